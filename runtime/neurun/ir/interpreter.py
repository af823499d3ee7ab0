"""The meaning of a `Window`'s or a `Contraction`'s accumulator, in NumPy."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from neurun.ir.evaluate import reduction_identity
from neurun.ir.primitives import Contraction, Sliding, Window, WindowGeometry
from neurun.ir.tensor import F64, I64, Tensor
from neurun.ir.view import View


def terms_of(
    primitive: Sliding, values: Mapping[Tensor, np.ndarray], floats: np.dtype
) -> tuple[np.ndarray, np.ndarray | None]:
    """The source and the weights as the numbers that are combined. Float sums are formed in `floats`."""
    # Sums of products of 16-bit integers are exact in float64, where BLAS can form them.
    narrow = isinstance(primitive, Contraction) and primitive.source.dtype.itemsize <= 2
    working = floats if primitive.dtype.kind == "f" else F64 if narrow else I64

    def read(view: View) -> np.ndarray:
        return view.array(values.get(view.tensor)).astype(working, copy=False)

    source = read(primitive.source) - primitive.source_zero
    if not (view := primitive.operands.get("weights")):
        return source, None
    rank = primitive.batch_rank if isinstance(primitive, Contraction) else 0
    shape = (extent if step or axis >= rank else 1 for axis, (extent, step) in enumerate(view.axes))
    weights = read(view._replace(shape=tuple(shape)))  # Those that a batch shares are read once.
    if isinstance(primitive, Contraction) and primitive.scales:
        weights = weights * read(primitive.scales).repeat(primitive.depth // primitive.scales.shape[0], 0)
    return source, weights


def accumulate(primitive: Sliding, source: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    combine = primitive.combine if isinstance(primitive, Window) else "add"
    total = np.full(primitive.shape, reduction_identity(combine, primitive.dtype), source.dtype)
    rank = primitive.batch_rank
    batch = (slice(None),) * rank
    for tap in np.ndindex(primitive.taps):
        spans = map(_overlap, primitive.geometries, tap, total.shape[rank:], source.shape[rank:])
        written, read = zip(*spans, strict=True)
        part, terms = total[batch + written], source[batch + read]
        if not part.size:
            continue
        if weights is not None and isinstance(primitive, Contraction):
            rows = terms.reshape(*terms.shape[:rank], -1, primitive.depth)
            terms = (rows @ np.ascontiguousarray(weights[batch + tap].mT).mT).reshape(part.shape)
        elif weights is not None:
            terms = terms * weights[tap]
        (np.maximum if combine == "max" else np.add)(part, terms, out=part)
    return (total if primitive.dtype.kind == "f" else total.astype(I64)).astype(primitive.dtype, copy=False)


def _overlap(geometry: WindowGeometry, tap: int, outputs: int, extent: int) -> tuple[slice, slice]:
    """The outputs for which this tap lies inside the source, and the positions that they read."""
    shift = tap * geometry.dilation - geometry.leading_pad
    first = max(-(shift // geometry.stride), 0)
    end = max(min(-((shift - extent) // geometry.stride), outputs), first)
    return slice(first, end), slice(
        first * geometry.stride + shift, end * geometry.stride + shift, geometry.stride
    )
