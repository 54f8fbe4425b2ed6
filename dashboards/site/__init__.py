"""The dashboard: a read-only site over the store."""
