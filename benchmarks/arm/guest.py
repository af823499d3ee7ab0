"""Runs on the emulated machine: calls each pickled function that arrives, and sends back what came of it."""

import gc
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from benchmarks.worker import Arrays, load_litert
from neurun import system
from neurun.errors import NeurunError, RangeFault
from neurun.plan.backend import Control, Runner, Segment

T = TypeVar("T")
_START, _STOP = -7001, -7002  # What count_blocks.c watches for.
_runners: dict[int, Runner] = {}


def _counted(work: Callable[[], T]) -> T:
    gc.disable()
    try:
        with suppress(OSError):
            os.close(_START)
        result = work()
        with suppress(OSError):
            os.close(_STOP)
        return result
    finally:
        gc.enable()


def processor() -> system.Processor:
    return system.processor()


def load(number: int, segment: Segment, threads: int, living: set[int]) -> None:
    for dead in _runners.keys() - living:
        del _runners[dead]
    _runners[number] = segment.load(Control(threads))


def run(number: int, inputs: Arrays, timed: bool) -> tuple[list[tuple[int, int]] | None, Arrays]:
    runner = _runners[number]

    def infer() -> tuple[list[tuple[int, int]] | None, Arrays]:
        for port, array in zip(runner.inputs, inputs, strict=True):
            port[...] = array
        return (runner.run_timed if timed else runner.run)(), [port.copy() for port in runner.outputs]

    return _counted(infer)


def run_litert(path: str, inputs: Arrays) -> bool:
    """Says whether it could."""
    try:
        infer, _ = load_litert(path, inputs, 1)
        infer()  # The first run also lays its operators out.
    except (RuntimeError, ValueError):
        return False
    _counted(infer)
    return True


def serve() -> None:
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while requests.peek(1):
        function, arguments = pickle.load(requests)
        try:
            reply = function(*arguments)
        except (NeurunError, RangeFault) as error:
            reply = error
        pickle.dump(reply, replies, protocol=5)
        replies.flush()
