"""Scalar formulas, in floats, in fixed point and as tables."""
