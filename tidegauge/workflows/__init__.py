"""What each command does, from checked input to a typed result. The commands and the Python API both call these."""
