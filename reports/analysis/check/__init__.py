"""Whether a build still gives right answers."""
