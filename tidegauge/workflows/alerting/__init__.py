"""Live alerts for `watch` and `record`. They have a process of their own, so that they delay no traffic."""
