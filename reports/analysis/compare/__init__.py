"""Whether one run, or one ceiling, is better or worse than another."""
