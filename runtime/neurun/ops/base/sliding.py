"""Where the windows of convolutions and pools lie."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from neurun.ir.primitives import WindowGeometry
from neurun.ir.tensor import Shape
from neurun.ops.base.common import Activation, Padding
from neurun.ops.base.operator import NoLoweringError, Operator, option, require

Region = tuple[slice, ...]


class Windowed(Operator):
    """Tensors are (batch, *spatial, channels)."""

    padding: Padding = option(0, Padding, default=Padding.SAME)
    stride_w: int = option(1, "int32", default=0)
    stride_h: int = option(2, "int32", default=0)
    fused_activation_function = Activation.NONE

    @property
    def strides(self) -> Shape:
        return self.stride_h, self.stride_w

    @property
    def dilations(self) -> Shape:
        return (1,) * len(self.strides)

    def margins(self, axis: int, extent: int, span: int) -> tuple[int, int]:
        """The padding before and after one spatial axis, for a window that covers `span` positions."""
        if self.padding == Padding.VALID:
            return 0, 0
        stride = self.strides[axis]
        needed = max((-(-extent // stride) - 1) * stride + span - extent, 0)
        return needed // 2, needed - needed // 2

    def geometry(self, extents: Shape, taps: Shape) -> tuple[tuple[WindowGeometry, ...], Shape]:
        """The slide along each spatial axis, and how many positions it has."""
        for name, values in ("strides", self.strides), ("dilations", self.dilations), ("window sizes", taps):
            require(min(values) > 0, f"its {name} {list(values)} must be positive")
        geometries, counts = [], []
        for axis, (extent, stride) in enumerate(zip(extents, self.strides, strict=True)):
            span = (taps[axis] - 1) * self.dilations[axis] + 1
            before, after = self.margins(axis, extent, span)
            geometries.append(WindowGeometry(taps[axis], stride, self.dilations[axis], before))
            counts.append(max((before + extent + after - span) // stride + 1, 0))
        return tuple(geometries), tuple(counts)

    def positions(self, extents: Shape, taps: Shape) -> Shape:
        _, counts = self.geometry(extents, taps)
        require(all(counts) or not all(extents), f"its {list(taps)} window does not fit in {list(extents)}")
        return counts


def overlap(geometry: WindowGeometry, tap: int, outputs: int, extent: int) -> tuple[slice, slice] | None:
    """The outputs for which one tap lies inside the source, and the positions that it reads there."""
    start = tap * geometry.dilation - geometry.leading_pad
    first, last = (
        max(-(start // geometry.stride), 0),
        min((extent - 1 - start) // geometry.stride, outputs - 1),
    )
    if first > last:
        return None
    return slice(first, last + 1), slice(
        start + first * geometry.stride, start + last * geometry.stride + 1, geometry.stride
    )


def overlaps(
    geometries: Sequence[WindowGeometry], outputs: Shape, extents: Shape
) -> Iterator[tuple[Shape, Region, Region]]:
    """Each tap that meets the source, with both sides of its `overlap` as indices into whole tensors."""
    axes = [
        [(tap, *parts) for tap in range(geometry.taps) if (parts := overlap(geometry, tap, count, extent))]
        for geometry, count, extent in zip(geometries, outputs, extents, strict=True)
    ]
    for choice in itertools.product(*axes):
        tap, written, read = zip(*choice, strict=True)
        yield tap, (slice(None), *written), (slice(None), *read)


def check_reach(geometries: Sequence[WindowGeometry], outputs: Shape, extents: Shape) -> None:
    """Backends may copy the source with its padding, which a huge dilation would make huge too."""
    for geometry, count, extent in zip(geometries, outputs, extents, strict=True):
        if (
            max(geometry.reach(count), geometry.stride, geometry.dilation)
            > 4 * (extent + count + geometry.taps) + 256
        ):
            raise NoLoweringError("its window lies mostly in the padding")


def margins_of(geometries: Sequence[WindowGeometry], outputs: Shape, extents: Shape) -> list[tuple[int, int]]:
    """The padding that the windows reach into, for each axis of the whole source."""
    sizes = zip(geometries, outputs, extents, strict=True)
    spatial = [
        (geometry.leading_pad, max(geometry.reach(count) - geometry.leading_pad - extent, 0))
        for geometry, count, extent in sizes
    ]
    return [(0, 0), *spatial, (0, 0)]
