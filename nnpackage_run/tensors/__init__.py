"""Tensor files, random inputs and comparing."""
