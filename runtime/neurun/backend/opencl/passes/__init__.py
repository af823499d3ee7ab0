"""Chooses how primitives are fused, tiled, ordered and stored on a GPU."""
