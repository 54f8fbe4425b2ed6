"""Logs and tables from real systems. Each file is staged in temporary tables, then merged into a run."""
