"""Audio and text features."""
