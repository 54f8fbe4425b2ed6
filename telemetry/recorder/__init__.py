"""A pass-through proxy that gives real visitors a row for each request."""
