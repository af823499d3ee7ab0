"""Opens a model here, or on the board that `--target` and `--launcher` name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import neurun
from nnpackage_run.errors import UsageError

if TYPE_CHECKING:
    from neurun.board import Board, BoardSession

    AnySession = neurun.Session | BoardSession


def chosen_board(target: str | None, launcher: str | None, local_flags: dict[str, object]) -> Board | None:
    """`local_flags` has the values of those that cannot work on a board."""
    if launcher is None:
        if target:
            raise UsageError("--target needs a way to run its code", "give --launcher, or see nnpkg export")
        return None
    if given := [flag for flag, value in local_flags.items() if value]:
        raise UsageError(
            f"{' and '.join(given)} cannot be used with --launcher", "leave one or the other out"
        )
    from neurun.board import Board

    try:
        return Board.of(target, launcher)
    except neurun.ConfigError as error:
        raise UsageError(error.message, error.hint) from error


def open_session(path: str, board: Board | None, placement: dict[str, Any], **options: Any) -> AnySession:
    """A board needs no `placement`: it has one backend, and refuses a model that would fall back."""
    if board is None:
        return neurun.Session(path, **placement, **options)
    from neurun.board import BoardSession

    return BoardSession(path, board, **options)
