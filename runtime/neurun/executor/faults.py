"""Turns whatever went wrong below the API into one of the errors that users see."""

from __future__ import annotations

from collections.abc import Sequence

from neurun.errors import ConfigError, LimitError, NeurunError, RangeFault, RunError
from neurun.records import Placed
from neurun.system import is_out_of_memory, out_of_memory


def raise_explained(error: BaseException, kind: type[NeurunError], placement: Sequence[Placed] = ()) -> None:
    """Raises the `NeurunError` that a foreign error stands for; any other is left to the caller."""
    if isinstance(error, Exception) and not isinstance(error, NeurunError):
        raise _explained(error, kind, placement) from error


def _explained(error: Exception, kind: type[NeurunError], placement: Sequence[Placed]) -> NeurunError:
    """`kind` is for an error that has no better explanation."""
    if is_out_of_memory(error):
        return out_of_memory()
    match error:
        case RangeFault(operator=index):
            name = f" ({placement[index].op})" if 0 <= index < len(placement) else ""
            return RunError(
                f"operator {index}{name}: an index or a divisor is out of range", "check the inputs"
            )
        case RecursionError():
            return LimitError("the model is nested too deeply to run from this deep in the program")
        case OSError(filename=str(path)):
            return ConfigError(f"cannot use {path}: {error.strerror}")
    return kind(f"unexpected {type(error).__name__}: {error}")
