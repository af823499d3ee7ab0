"""Passes over graphs: linking, specialising and folding."""
