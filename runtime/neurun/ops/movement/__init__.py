"""Operators that move, index or place elements."""
