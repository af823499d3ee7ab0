"""Packages as test cases: making them and running them."""
