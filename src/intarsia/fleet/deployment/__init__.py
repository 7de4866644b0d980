"""A plan as scripts, manifests or SkyPilot tasks."""
