"""Requests replayed on simulated engines."""
