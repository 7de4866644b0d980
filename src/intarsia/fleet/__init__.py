"""Planning and serving fleets of GPUs for LLMs. Nothing here imports torch."""

from intarsia.fleet.planner.layouts import best_layout

__all__ = ["best_layout"]
