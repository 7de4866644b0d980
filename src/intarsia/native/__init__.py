"""The native kernel generator: a region becomes a list of kernel calls, run by one call into C."""
