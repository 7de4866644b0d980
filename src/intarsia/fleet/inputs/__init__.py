"""`fleet.yaml`, and the traces, prices and stock that it names."""
