"""From formulas and nests to steps, C and Triton: fusion, the arena and schedules."""
