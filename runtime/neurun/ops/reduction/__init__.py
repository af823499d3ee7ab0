"""Reductions, pools, norms and searches."""
