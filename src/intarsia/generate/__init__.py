"""Generating tokens: the step over a cache in pages, the scheduler, sampling and drafts."""
