"""Decides which backend runs each operator."""
