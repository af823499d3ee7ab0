"""Translates NNAPI's operands and operations into a graph."""
