"""How long work takes on a server. Nothing here opens a store, a socket or a clock."""
