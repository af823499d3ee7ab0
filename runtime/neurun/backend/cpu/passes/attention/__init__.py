"""Joins two products and the softmax between them into one primitive."""
