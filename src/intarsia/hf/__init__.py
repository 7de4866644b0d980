"""All that knows transformers or sentence-transformers. Neither is imported until a model needs it."""
