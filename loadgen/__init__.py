"""Scenarios, Locust users, arrivals, the ceiling search and the simulators. Internal."""
