"""Turns stored runs into evidence for the performance model, and chooses among its forecasts."""
