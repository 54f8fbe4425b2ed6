"""How much load a server can take: which level to try, how a step is judged, and what the steps amount to."""
