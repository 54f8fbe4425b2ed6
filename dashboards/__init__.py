"""Live views: the terminal, Locust's web UI and the dashboard. Internal."""
