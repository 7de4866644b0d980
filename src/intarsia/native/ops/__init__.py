"""One rule for each ATen operator, by family."""
