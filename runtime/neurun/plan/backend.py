"""The seam between the runtime and its backends. A warm start imports this, so it stays light."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from neurun.config import Tuning
from neurun.errors import CancelledError, RunError
from neurun.records import KernelInfo

if TYPE_CHECKING:
    from neurun.ir.graph import Graph, Node

LARGE_ARRAY = 96 << 10
UNFIT_ARRAYS = 3  # The status of a bound run that did not take its arrays, and did nothing.

Copies = Sequence[tuple[np.ndarray, np.ndarray]]
"""Pairs of a target and its source, both contiguous, of one shape and type."""

BoundRun = Callable[[tuple[Any, ...]], int]
"""Runs on a tuple of arrays, and gives a status: 0, or one for `Runner.check`."""

Progress = Callable[[int, int], None]
"""Told how many kernels are compiled, and of how many."""


class Control:
    """What a context shares with all its runners."""

    def __init__(self, threads: int = 1) -> None:
        self.threads = threads
        self.cancel = ctypes.c_int32(0)  # Any thread may set it; runners poll it and return early.

    def check(self) -> None:
        if self.cancel.value:
            raise CancelledError("the run was cancelled")


class StaleSegmentError(RunError):
    """A driver refused to load a segment's code. Compiling it again may help."""


class DevicePort(NamedTuple):
    """One of a runner's inputs, as its device holds it."""

    runner: Runner
    port: int


class Runner(ABC):
    """A segment in one context: fill `inputs`, call `run`, read `outputs`. One thread at a time may use it.

    The arrays belong to the runner and match the segment graph's lists. A run may overwrite its
    inputs. An output that is an input updated in place, as a variable is, is one array in both lists.
    """

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    device_bytes: int = 0
    keeps_updates = False  # While set, the inputs that a run updates go neither to its device nor back.

    @abstractmethod
    def run(self) -> None:
        """Raises `RangeFault` or `RunError`."""

    def warm_up(self) -> bool:
        """Spares the first run its page faults. Says whether a run is short, and harmless to rehearse."""
        return False

    def bind(self, ports: Sequence[int]) -> BoundRun | None:
        """`run` on other arrays than its own, for these places in `inputs + outputs`; None if it cannot.

        The inputs are not written, unless outputs lie over them, which they may.
        """
        return None

    def hold(self, port: int, source: np.ndarray | DevicePort) -> None:
        """For a runner with `device_bytes`: puts an input's values on the device."""
        raise NotImplementedError

    def fetch(self, port: int) -> None:
        """The reverse, into the runner's own array."""
        raise NotImplementedError

    def check(self, status: int) -> None:
        """Raises the error that a status stands for. With none, the arrays did not fit, and nothing ran."""
        return None

    def repeater(self, condition: np.ndarray, before: Copies, after: Copies) -> Callable[[int], None]:
        """Gives a function that runs between these copies while a bool holds, for at most so many rounds."""

        def repeat(rounds: int) -> None:
            for _ in takewhile(lambda _: condition.item(), range(rounds)):
                for target, source in before:
                    target[...] = source
                self.run()
                for target, source in after:
                    target[...] = source

        return repeat

    @abstractmethod
    def run_timed(self) -> list[tuple[int, int]]:
        """Runs, and gives each kernel's start and end in nanoseconds since the call."""


class Segment(ABC):
    """A compiled run of operators, which pickles. Any number of its runners may run at once."""

    kernels: list[KernelInfo]

    @abstractmethod
    def load(self, control: Control) -> Runner: ...


class Backend(ABC):
    """Creating one is cheap and imports nothing heavy. It raises `ConfigError` if it cannot run here."""

    name: str

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning

    @property
    @abstractmethod
    def device(self) -> str:
        """What the code runs on, for people."""

    @property
    def identity(self) -> object:
        """All outside `tuning` that its compiled code depends on, for cache keys."""
        return self.device

    def import_compiler(self) -> None:
        """Called ahead of need, when there is time to spare."""
        return None

    @abstractmethod
    def refusal(self, node: Node) -> str | None:
        """Why this backend cannot run a node whose shapes are inferred; None if it can."""

    @abstractmethod
    def compile(self, graph: Graph, progress: Progress | None = None) -> Segment:
        """Compiles a graph with static shapes whose outputs are distinct, and written by its nodes."""
