"""Scenarios, Locust users, their arrivals and transport, and the simulators. Internal."""
