"""Attention as one kernel, which is a loop over ordinary kernels on small blocks."""
