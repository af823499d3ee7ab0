"""Lengths at run time: follows unknown dimensions through a graph, so that one plan serves many sizes."""
