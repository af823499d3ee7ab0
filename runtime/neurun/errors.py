"""The errors that users see. Each names its cause and, in `hint`, the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class NeurunError(Exception):
    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}; {self.hint}" if self.hint else self.message


class ConfigError(NeurunError):
    """A setting is wrong, or asks for something that this machine cannot serve."""


class ModelError(NeurunError):
    """A package or model is malformed."""


class UnsupportedError(ModelError):
    """A well-formed model needs something that is not implemented."""


class LimitError(ModelError):
    """A model is past one of the stated limits."""


class InputError(NeurunError):
    """The model cannot take these inputs."""


class AccuracyError(NeurunError):
    """A quantised model is too far from the float model."""


class RunError(NeurunError):
    """An operator or a device failed during a run."""


class CancelledError(RunError):
    """A run was stopped before it finished."""


class RangeFault(Exception):
    """A kernel met an index or a divisor that it cannot use."""

    def __init__(self, operator: int) -> None:
        super().__init__(operator)
        self.operator = operator


@contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    """For importing the libraries of one of the package's optional extras."""
    try:
        yield
    except ImportError as error:
        raise ConfigError(f"{purpose} needs {error.name}", f"pip install 'nnpackage-run[{extra}]'") from error
