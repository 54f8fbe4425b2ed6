"""The DuckDB store. Locust's processes never import this package."""
