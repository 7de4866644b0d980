"""What an engine's steps cost, and the rate of requests that follows."""
