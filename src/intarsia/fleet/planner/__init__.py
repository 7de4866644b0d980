"""From a scenario to the cheapest replicas that serve it."""
