"""What the rules produce: formulas, loop nests, and calls of tuned kernels."""
