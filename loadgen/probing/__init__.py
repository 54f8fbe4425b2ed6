"""Questions with exact answers, for `tidegauge check` and for canaries."""
