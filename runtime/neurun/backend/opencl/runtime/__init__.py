"""Finds the device, builds programs and runs them."""
