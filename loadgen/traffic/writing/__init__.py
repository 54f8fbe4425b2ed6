"""Prose, code and JSON of our own making. Each file has `write(random)`, which gives one passage."""
