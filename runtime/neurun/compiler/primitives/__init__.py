"""Lowering to primitives, and the passes over them that all generated backends share."""
