"""Tensors and graphs, and the lower IR: views, scalar expressions and primitives."""
