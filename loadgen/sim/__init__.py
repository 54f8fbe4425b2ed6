"""Simulated servers, for practice without the hardware."""
