"""Verdicts on the figures, as typed results. Putting them into words is left to `reports.documents`."""
