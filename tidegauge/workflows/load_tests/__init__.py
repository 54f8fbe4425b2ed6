"""Sending load: planning it, starting Locust, and following a run or a ceiling to its end."""
