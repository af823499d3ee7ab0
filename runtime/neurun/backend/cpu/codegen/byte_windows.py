"""8-bit depthwise convolution on the byte dot product: each lane holds one channel of four source rows."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from neurun.backend.cpu.codegen import neon
from neurun.backend.cpu.codegen.arithmetic import has_byte_permute, permute_bytes
from neurun.backend.cpu.codegen.dots import DOTS, byte_dot, flipped_zero, with_signedness
from neurun.backend.cpu.codegen.kernel import Frame
from neurun.backend.cpu.codegen.loops import even_step
from neurun.backend.cpu.codegen.window_geometry import ACROSS, DOWN, tap_users
from neurun.backend.cpu.codegen.windows import RowGroup, WindowKernel
from neurun.backend.cpu.llvm.values import Value, joined
from neurun.backend.cpu.target import Target
from neurun.ir.primitives import Window
from neurun.ir.tensor import I8, I32, U8
from neurun.ir.view import ceil_div

GROUP = 4
MAX_TAPS = 49


def suits_bytes(window: Window, target: Target) -> bool:
    if not (byte_dot(target) and window.source.dtype in (I8, U8) and window.dtype == I32 and window.weights):
        return False
    weights = window.weights.array()
    fits = weights.min() >= -256 and weights.max() <= 254  # As the sum of two signed bytes.
    return fits and window.shape[-1] >= GROUP and window.taps[0] > 1 and weights[..., 0].size <= MAX_TAPS


class ByteWindowKernel(WindowKernel):
    def __init__(self, window: Window, target: Target) -> None:
        self._dot = DOTS[byte_dot(target) or ""]
        self._groups: list[RowGroup] = []
        super().__init__(window, target)

    def _strip_height(self, window: Window) -> int:
        return self._choose_tile(window)[0]

    def _choose_tile(self, window: Window) -> tuple[int, int]:
        """A second row of outputs is worth having if it needs no further group of source rows."""
        one, two = (ceil_div(len(tap_users(self._down, rows)), GROUP) for rows in (1, 2))
        paired = one == two and (window.shape[DOWN] % 2 == 0 or window.shape[DOWN] > 4)
        room = min(self.target.unrolling.byte_stencil_sums, self.target.registers // 2)
        return 1 + paired, even_step(window.shape[ACROSS], room >> paired)

    def _seen_zero(self, window: Window) -> int:
        return flipped_zero(self._dot, window.source.dtype, window.source_zero)

    def _packed(self, window: Window, factors: np.ndarray) -> np.ndarray:
        lower = np.clip(factors, -128, 127)
        planes = [lower, factors - lower] if (factors != lower).any() else [lower]
        uses = list(tap_users(self._down, self._height).items())
        rows: list[np.ndarray] = []
        for first in range(0, len(uses), GROUP):
            members = uses[first : first + GROUP]
            group = RowGroup([offset for offset, _ in members], [])
            for row in sorted({row for _, users in members for row, _ in users}):
                for plane in planes:
                    quads = np.zeros((*plane.shape[1:], GROUP), I8)
                    for place, (_, users) in enumerate(members):
                        quads[..., place] = sum(plane[tap] for user, tap in users if user == row)
                    group.users.append((row, len(rows)))
                    rows.append(quads.view(I32)[..., 0])
            self._groups.append(group)
        return np.stack(rows)

    def _variant(self) -> tuple:
        return tuple(len(group.users) for group in self._groups)

    def _row_groups(self, frame: Frame, sums: list[Value]) -> Iterator[RowGroup]:
        return iter(self._groups)

    def _pixel(self, rows: list[Value]) -> Value:
        lanes = rows[0].lanes
        if rows[0].number is not None:
            return with_signedness(self._dot, rows[0].spread(GROUP * lanes))
        if self.target.is_aarch64:
            return with_signedness(self._dot, neon.interleaved((rows * GROUP)[:GROUP]))
        order = [(row if row < len(rows) else 0, lane) for lane in range(lanes) for row in range(GROUP)]
        if lanes == 16 and len(rows) > 2 and has_byte_permute(self.target):  # It spares an insertion.
            low, high = (joined(pair).resized(64) for pair in (rows[:2], rows[2:]))
            indices = low.function.vector([row // 2 * 64 + row % 2 * 16 + lane for row, lane in order], U8)
            return with_signedness(self._dot, permute_bytes(low, high, indices))
        whole = joined([*rows, rows[0]] if len(rows) == 1 else rows).resized(GROUP * lanes)
        return with_signedness(self._dot, whole.pick([row * lanes + lane for row, lane in order]))

    def _accumulate(self, total: Value, pixel: Value, weight: Value | None) -> Value:
        assert weight is not None
        lanes = min(total.lanes, self.target.lanes)
        operands = (
            total.pieces(lanes),
            pixel.pieces(GROUP * lanes),
            [w.bitcast(I8) for w in weight.pieces(lanes)],
        )
        return joined([self._dot.apply(self.target, *each) for each in zip(*operands, strict=True)])
