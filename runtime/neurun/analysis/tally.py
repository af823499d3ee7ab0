"""Running sums over samples, from which signal-to-noise ratios and the use of a range follow."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from neurun.analysis.layer_errors import LayerError, ModelComparison, OutputSnr
from neurun.analysis.pairing import LayerPair, layer_name
from neurun.ir.tensor import Tensor
from neurun.ops.base.common import is_quantized, quantization_of
from neurun.records import TensorInfo

MASK = 1e30  # Attention masks hold the largest floats, where any large value would do.
_SAFE_SUMS = 1e-20, 1e30  # Between these, float32 has lost no square to underflow or overflow.


class ErrorTally:
    """Leaves out the elements where the expected value is NaN, infinite or a mask."""

    def __init__(self) -> None:
        self.signal = self.noise = 0.0
        self.measured = False

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        self.measured = True
        if expected.shape != actual.shape or not {expected.dtype.kind, actual.dtype.kind} <= set("biuf"):
            self.noise += 0 if np.array_equal(expected, actual) else math.inf
            return
        expected, actual = expected.reshape(-1), actual.reshape(-1)
        if expected.dtype == actual.dtype == np.float32:
            error = actual - expected
            signal, noise = float(expected @ expected), float(error @ error)
            if _SAFE_SUMS[0] < signal < _SAFE_SUMS[1] and noise < _SAFE_SUMS[1]:
                self.signal += signal
                self.noise += noise
                return
        expected = expected.astype(float)
        ordinary = np.abs(expected) < MASK
        expected, error = expected[ordinary], (actual - expected)[ordinary]
        self.signal += float(expected @ expected)
        self.noise += float(np.nan_to_num(error @ error, nan=math.inf, posinf=math.inf))

    @property
    def decibels(self) -> float:
        if not self.noise:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio else -math.inf


class RangeTally:
    """How real values fit a quantised tensor."""

    def __init__(self, tensor: Tensor) -> None:
        grid, limits = quantization_of(tensor), np.iinfo(tensor.dtype)
        self._step = grid.scale
        self._low, self._high = ((end - grid.zero_point) * grid.scale for end in (limits.min, limits.max))
        self._least, self._most = math.inf, -math.inf
        self._outside = self._count = 0

    @staticmethod
    def of(tensor: Tensor) -> RangeTally | None:
        return RangeTally(tensor) if is_quantized(tensor) and quantization_of(tensor).per_tensor else None

    def add(self, values: np.ndarray) -> None:
        if not values.size:
            return
        least, most = float(values.min()), float(values.max())
        self._least, self._most = min(self._least, least), max(self._most, most)
        self._count += values.size
        # A whole step, since a range such as softmax's stops one short of its round end.
        low, high = self._low - self._step, self._high + self._step
        if least < low:
            self._outside += int(np.count_nonzero(values < low))
        if most > high:
            self._outside += int(np.count_nonzero(values > high))

    @property
    def clipped(self) -> float:
        return self._outside / max(self._count, 1)

    @property
    def used(self) -> float:
        return max(min(self._most, self._high) - max(self._least, self._low), 0) / (self._high - self._low)


class LayerTally:
    def __init__(self, pair: LayerPair) -> None:
        self._labels = pair.a.index, pair.a.op.name, layer_name(pair.a), pair.b.index
        self.so_far, self.own, self.range = ErrorTally(), ErrorTally(), RangeTally.of(pair.b.output)

    def result(self) -> LayerError:
        own = self.own.decibels if self.own.measured else None
        fit = (self.range.clipped, self.range.used) if self.range else (None, None)
        return LayerError(*self._labels, self.so_far.decibels, own, *fit)


class ModelTally:
    def __init__(self, outputs: Sequence[TensorInfo]) -> None:
        self._names = [info.name for info in outputs]
        self._layers: dict[tuple[int, int], LayerTally] = {}
        self.outputs = [ErrorTally() for _ in outputs]
        self.samples = 0

    def layer(self, pair: LayerPair) -> LayerTally:
        """The same one for every input shape."""
        if (key := (pair.a.index, pair.b.index)) not in self._layers:
            self._layers[key] = LayerTally(pair)
        return self._layers[key]

    def result(
        self, only_in_a: list[tuple[int, str]], only_in_b: list[tuple[int, str]], bound_db: float
    ) -> ModelComparison:
        layers = [each.result() for each in self._layers.values()]
        outputs = [
            OutputSnr(name, each.decibels) for name, each in zip(self._names, self.outputs, strict=True)
        ]
        return ModelComparison(layers, outputs, self.samples, only_in_a, only_in_b, bound_db)
