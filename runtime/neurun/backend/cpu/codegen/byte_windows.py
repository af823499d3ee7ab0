"""8-bit depthwise convolution on the byte dot product: each lane holds one channel of four source rows."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from neurun.backend.cpu.codegen.arithmetic import has_byte_permute, permute_bytes
from neurun.backend.cpu.codegen.dots import DOTS, byte_dot, flipped_zero, with_signedness
from neurun.backend.cpu.codegen.kernel import Frame
from neurun.backend.cpu.codegen.loops import even_step
from neurun.backend.cpu.codegen.windows import ACROSS, DOWN, Band, WindowKernel
from neurun.backend.cpu.llvm.values import Value, joined
from neurun.backend.cpu.target import Target
from neurun.ir.primitives import Window
from neurun.ir.tensor import I8, I32, U8
from neurun.ir.view import ceil_div

GROUP = 4
MAX_TAPS = 49
MAX_SUMS = 14


def suits_bytes(window: Window, target: Target) -> bool:
    if (
        not byte_dot(target)
        or window.source.dtype not in (I8, U8)
        or window.dtype != I32
        or window.weights is None
    ):
        return False
    weights = window.weights.array()
    fits = weights.min() >= -256 and weights.max() <= 254  # As the sum of two signed bytes.
    return fits and window.shape[-1] >= GROUP and window.taps[0] > 1 and weights[..., 0].size <= MAX_TAPS


class ByteWindowKernel(WindowKernel):
    def __init__(self, window: Window, target: Target) -> None:
        self._dot = DOTS[byte_dot(target) or ""]
        self._plan: list[Band] = []
        super().__init__(window, target)

    def _choose_tile(self, window: Window) -> tuple[int, int]:
        """A second row of outputs is worth having if it needs no further group of source rows."""
        height, down = window.shape[DOWN], self._down
        one, two = (
            ceil_div(len({y * down.stride + t * down.dilation for y, t in np.ndindex(n, down.taps)}), GROUP)
            for n in (1, 2)
        )
        paired = one == two and (height % 2 == 0 or height > 4)
        return 1 + paired, even_step(
            window.shape[ACROSS], min(MAX_SUMS, self.target.registers // 2) >> paired
        )

    def _seen_zero(self, window: Window) -> int:
        return flipped_zero(self._dot, window.source.dtype, window.source_zero)

    def _packed(self, window: Window, factors: np.ndarray) -> np.ndarray:
        lower = np.clip(factors, -128, 127)
        planes = [lower, factors - lower] if (factors != lower).any() else [lower]
        uses = list(self._row_taps().items())
        rows: list[np.ndarray] = []
        for first in range(0, len(uses), GROUP):
            group = uses[first : first + GROUP]
            band = Band([offset for offset, _ in group], [])
            for row in sorted({row for _, users in group for row, _ in users}):
                for plane in planes:
                    quads = np.zeros((*plane.shape[1:], GROUP), I8)
                    for place, (_, users) in enumerate(group):
                        quads[..., place] = sum(plane[tap] for user, tap in users if user == row)
                    band.uses.append((row, len(rows)))
                    rows.append(quads.view(I32)[..., 0])
            self._plan.append(band)
        return np.stack(rows)

    def _variant(self) -> tuple:
        return tuple(len(band.uses) for band in self._plan)

    def _bands(self, frame: Frame, sums: list[Value]) -> Iterator[Band]:
        return iter(self._plan)

    def _pixel(self, rows: list[Value]) -> Value:
        lanes = rows[0].lanes
        if rows[0].number is not None:
            return with_signedness(self._dot, rows[0].spread(GROUP * lanes))
        order = [(row if row < len(rows) else 0, lane) for lane in range(lanes) for row in range(GROUP)]
        if lanes == 16 and len(rows) > 2 and has_byte_permute(self.target):  # It spares an insertion.
            low, high = (joined(pair).resized(64) for pair in (rows[:2], rows[2:]))
            indices = low.function.vector([row // 2 * 64 + row % 2 * 16 + lane for row, lane in order], U8)
            return with_signedness(self._dot, permute_bytes(low, high, indices))
        whole = joined([*rows, rows[0]] if len(rows) == 1 else rows).resized(GROUP * lanes)
        return with_signedness(self._dot, whole.pick([row * lanes + lane for row, lane in order]))

    def _gather(self, total: Value, pixel: Value, weight: Value | None) -> Value:
        assert weight is not None
        return self._dot.apply(self.target, total, pixel, weight.bitcast(I8))
