"""Convolutions with fewer multiplications, by Winograd's algorithm, and the guard on its rounding."""
