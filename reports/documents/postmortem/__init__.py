"""The post-mortem in words. `document` lays it out, and the other modules word its parts."""
