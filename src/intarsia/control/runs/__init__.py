"""Choosing a resource for a task, admitting a run, and seeing it through."""
