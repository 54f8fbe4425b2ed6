"""Summaries, comparisons, verdicts and post-mortems, and their renderers. Internal."""
