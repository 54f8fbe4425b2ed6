"""Reading servers' own metrics, once a second."""
