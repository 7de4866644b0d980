"""Users' text, images, sound, tensors and model configurations, as values."""
