"""A convolution with very few outputs leaves most columns of a tensor core idle. Its taps can fill them."""

from __future__ import annotations

from functools import reduce
from operator import add

import numpy as np

from neurun.backend.opencl.codegen.gemm.kernel import contraction_time
from neurun.backend.opencl.codegen.gemm.tensor_cores import TensorEngine
from neurun.backend.opencl.codegen.kernel import QUAD
from neurun.backend.opencl.codegen.maps import TAPS_AT_ONCE, map_time
from neurun.backend.opencl.costs import STAGE
from neurun.backend.opencl.target import OpenclTarget
from neurun.ir.expr import accumulator, load
from neurun.ir.operations import Op
from neurun.ir.primitives import Contraction, Map, Primitive, WindowGeometry, store
from neurun.ir.tensor import Tensor
from neurun.ir.view import View, ceil_div


def widened(primitive: Primitive, target: OpenclTarget) -> list[Primitive]:
    """The primitive, or the two that do its work sooner."""
    if not isinstance(primitive, Contraction) or primitive.weights.tensor.data is None or primitive.scales:
        return [primitive]
    if primitive.shape[-1] >= TensorEngine.side or not 1 < primitive.taps[-1] <= TAPS_AT_ONCE:
        return [primitive]
    product, total = taps_as_columns(primitive)
    time = contraction_time(product, target) + STAGE + map_time(total, target)
    return [product, total] if time < contraction_time(primitive, target) else [primitive]


def taps_as_columns(convolution: Contraction) -> tuple[Contraction, Map]:
    """A product that keeps apart each tap along a row, and a map that adds those that belong together."""
    *outer, length, channels = convolution.shape
    row, dtype = convolution.geometries[-1], convolution.dtype
    used = row.taps * channels
    columns = ceil_div(used, QUAD) * QUAD
    by_tap = np.moveaxis(convolution.weights.compact(convolution.batch_rank).array(), -3, -2)
    packed = np.zeros((*by_tap.shape[:-3], 1, convolution.k_per_tap, columns), by_tap.dtype)
    packed[..., 0, :, :used] = by_tap.reshape(*by_tap.shape[:-2], used)
    weights = View.of(Tensor.constant(packed))
    partials = View.of(Tensor((*outer, row.reach(length), columns), dtype))
    product = convolution.replaced(
        shape=partials.shape,
        stores=store(partials, accumulator(dtype)),
        geometries=(*convolution.geometries[:-1], WindowGeometry(leading_pad=row.leading_pad)),
        weights=weights.broadcast_to((*convolution.weights.shape[:-3], *weights.shape[-3:])),
    )
    axes = [*partials.axes[:-2], (length, row.stride * columns), (channels, 1)]
    taps = (partials.with_axes(axes, tap * (row.dilation * columns + channels)) for tap in range(row.taps))
    total = reduce(add, map(load, taps))
    finish = Map(convolution.shape, convolution.stores, operators=convolution.operators)
    return product, finish.with_values(lambda expr: total if expr.op is Op.ACCUMULATOR else expr)
