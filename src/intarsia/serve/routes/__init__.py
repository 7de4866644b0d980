"""One module for each API: what its requests may say, and how its answers look."""
