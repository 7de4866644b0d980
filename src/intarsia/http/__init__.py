"""What `serve` and the fleet's gateway share: limits, keys, errors, metrics, and starting and stopping."""
