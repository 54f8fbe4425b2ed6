"""What to send and when, as pure functions of a seed."""
