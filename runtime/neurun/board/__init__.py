"""Runs a model on another machine: it is compiled here, and a launcher starts it there."""

from neurun.board.launcher import Board
from neurun.board.session import BoardSession

__all__ = ["Board", "BoardSession"]
