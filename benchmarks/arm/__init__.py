"""Arm without a board: an emulated machine, and a model of the cycles that its cores take."""
