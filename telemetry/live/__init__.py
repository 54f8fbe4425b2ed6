"""A run as it happens, from its journal."""
