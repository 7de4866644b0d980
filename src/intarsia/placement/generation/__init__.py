"""Planning how a model generates: on one step over pages, or else on `prefill` and `decode`."""
