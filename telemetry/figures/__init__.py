"""Every reported figure, each defined once, as a query."""
