"""Resizing and detection."""
