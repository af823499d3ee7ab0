"""`exec_time.json`: what each operator took on each backend under PROFILING_MODE."""

from __future__ import annotations

import json
import math
import os

import numpy as np

from neurun.errors import ConfigError
from neurun.ir.graph import Node
from neurun.ir.tensor import U8
from neurun.ops.table import OPERATORS
from neurun.placement.requests import EXEC_TIME_FILE

PERMUTE = "Permute"  # Upstream's name for a copy between backends.

_BYTES_PER_MICROSECOND = 400  # Of a copy that was never measured.
_SEGMENT_MICROSECONDS = 5

Key = tuple[str, str, int]
"""An operator's name, "1" if it has a quantised uint8 input, and the bytes of its operands."""


def key_of(node: Node) -> Key:
    quantized = any(tensor.dtype == U8 and tensor.quantization for tensor in node.inputs)
    kind = OPERATORS.get(node.op.name, type(node.op))
    name = (*kind.keys, kind.__name__)[0]
    return name, str(int(quantized)), sum(tensor.nbytes for tensor in node.inputs + node.outputs)


class ExecTimes:
    """Microseconds by backend, operator, quantisation and size."""

    def __init__(self, text: bytes | None) -> None:
        self._times: dict[tuple[str, str, str], dict[int, float]] = {}
        try:
            for backend, operators in json.loads(text or "{}").items():
                for name, kinds in operators.items():
                    for quantized, pairs in kinds.items():
                        for size, time in pairs:
                            self.record(backend, (name, quantized, int(size)), int(time))
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            raise ConfigError(
                f"{EXEC_TIME_FILE} is malformed", "remove it and run once with PROFILING_MODE=1"
            ) from None

    def record(self, backend: str, key: Key, microseconds: float) -> None:
        self._times.setdefault((backend, *key[:2]), {})[key[2]] = max(microseconds, 0)

    def estimate(self, backend: str, key: Key) -> float:
        """Interpolates between the measured sizes, and scales past them. Infinite if there are none."""
        measured, size = self._times.get((backend, *key[:2])), key[2]
        if not measured:
            return math.inf
        if size in measured:
            return measured[size]
        sizes, times = zip(*sorted(measured.items()), strict=True)
        return float(np.interp(size, sizes, times)) * max(1, size / max(sizes[-1], 1))

    def crossing(self, backend: str, nbytes: int) -> float:
        """The time for this many bytes to enter or to leave a segment."""
        both_ways = self.estimate(backend, (PERMUTE, "0", 2 * nbytes))
        return _SEGMENT_MICROSECONDS + (
            both_ways / 2 if both_ways < math.inf else nbytes / _BYTES_PER_MICROSECOND
        )

    def save(self) -> None:
        tree: dict[str, dict[str, dict[str, list[tuple[int, int]]]]] = {}
        for (backend, name, quantized), measured in self._times.items():
            pairs = [(size, round(time)) for size, time in sorted(measured.items())]
            tree.setdefault(backend, {}).setdefault(name, {})[quantized] = pairs
        unfinished = f"{EXEC_TIME_FILE}.{os.urandom(4).hex()}"
        with open(unfinished, "w") as file:
            json.dump(tree, file)
        os.replace(unfinished, EXEC_TIME_FILE)
