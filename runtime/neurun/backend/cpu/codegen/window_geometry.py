"""Which source pixels lie under a tile of windows.

Padding costs nothing: taps past the sides are left out, and rows past the ends read a blank row.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, product

from neurun.backend.cpu.codegen.evaluation import locate
from neurun.backend.cpu.codegen.kernel import Frame
from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.values import Index, Pointer
from neurun.backend.cpu.primitives import Stencil
from neurun.ir.primitives import WindowGeometry

DOWN, ACROSS = -3, -2


def tap_users(geometry: WindowGeometry, outputs: int) -> dict[int, list[tuple[int, int]]]:
    """For each source position along an axis of a tile, the outputs that use it, and by which tap."""
    users: dict[int, list[tuple[int, int]]] = {}
    for output, tap in product(range(outputs), range(geometry.taps)):
        users.setdefault(output * geometry.stride + tap * geometry.dilation, []).append((output, tap))
    return dict(sorted(users.items()))


def strips(f: Function, window: Stencil, most: int) -> Iterator[tuple[Index, int, range]]:
    """Each tile's first column, its width, and its real source columns. Like ones share a loop."""
    across, total, available = window.geometries[1], window.shape[ACROSS], window.source.shape[ACROSS]

    def form(left: int) -> tuple[int, range]:
        width, start = min(most, total - left), left * across.stride - across.leading_pad
        return width, range(max(0, -start), min(across.reach(width), available - start))

    for (width, inside), members in groupby(range(0, total, most), form):
        lefts = list(members)
        for left in f.loop(lefts[-1] + 1, lefts[0], most):
            yield left, width, inside


def source_row(
    frame: Frame, window: Stencil, origin: list[Index], row: Index, height: int, width: int
) -> Pointer:
    """Where a source row of a tile starts, were all its columns inside the image."""
    (down, across), source, (*batch, top, left, channel) = window.geometries, window.source, origin
    pitch, available = source.strides[ACROSS], source.shape[DOWN]
    y = frame.f.alike(top * down.stride)[0] + (row - down.leading_pad)
    start = locate(frame.pointer(source), source.strides, [*batch, y, left * across.stride, channel])
    start = start.at(-across.leading_pad * pitch)
    is_unpadded = not down.leading_pad and down.reach(window.shape[DOWN]) <= available
    last_top = (window.shape[DOWN] - height) * down.stride
    if is_unpadded or (isinstance(row, int) and 0 <= row - down.leading_pad < available - last_top):
        return start
    blank = frame.pointer(window.blank).at(across.reach(width) * max(-pitch, 0))
    return start.where((y >= 0) & (y < available), blank)
