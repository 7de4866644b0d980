"""A graph as pieces: what can run each, at what cost, and the best choice for each."""
