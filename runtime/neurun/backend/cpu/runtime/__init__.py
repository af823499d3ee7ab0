"""Runs a compiled segment: its tables, the native driver and the thread pool."""
