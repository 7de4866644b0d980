"""What users call: optimize, load, export and profile."""
