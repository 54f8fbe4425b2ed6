"""Protocol parsers: bytes and a time in, results out. None owns a socket."""
