"""`tidegauge ui`: the command's side of Locust's web UI."""
