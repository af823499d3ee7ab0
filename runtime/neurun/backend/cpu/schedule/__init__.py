"""Divides kernels among threads, and orders their work for the caches."""
