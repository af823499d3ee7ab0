"""The compiled model, the interface to backends, and the cache."""
