"""Exporting a plan as a library that needs no PyTorch. `docs/standalone.md` describes what is written."""
