"""`tidegauge nightly`: its file, its jobs, and what it publishes."""
