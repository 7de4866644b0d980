"""Running a causal language model step by step, with a key-value cache."""
