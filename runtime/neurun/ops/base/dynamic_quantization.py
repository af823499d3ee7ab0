"""Quantises the rows of a float source to int8 during the run, for products with int8 weights.

Whatever `asymmetric_quantize_inputs` says, there is a zero point, as in LiteRT's default kernels: it never
makes a step larger, and halves it for rows of one sign.
"""

from __future__ import annotations

import numpy as np

from neurun.ir.expr import fma, load, maximum, minimum, round_even, select
from neurun.ir.primitives import Primitive, Reduction, store
from neurun.ir.tensor import F32, F64, I8, I32, Shape, Tensor
from neurun.ir.view import View


def quantized_rows(values: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """In NumPy: the int8 values less their zero points, and a scale for each row of the last `rank` axes."""
    axes = tuple(range(-rank, 0))
    low = values.min(axes, keepdims=True, initial=0)
    scales = (values.max(axes, keepdims=True, initial=0) - low) / 255
    gains = np.where(scales > 1e-36, 1 / scales, 0)
    zeros = np.rint(np.fmax(-128 - low * gains, -128).clip(max=127))
    unrounded = (values.astype(F64) * gains + zeros).astype(F32)
    return np.rint(np.fmax(unrounded, -128).clip(max=127)) - zeros, scales


def quantize_rows(source: View, rank: int) -> tuple[Primitive, Tensor, Tensor, Tensor]:
    """The same as a primitive. It is given with the rows, scales and zero points that it writes."""
    each_row: Shape = source.shape[:-rank] + (1,) * rank
    rows, scales, zeros = Tensor(source.shape, I8), Tensor(each_row, F32), Tensor(each_row, I8)
    value = load(source)
    low = minimum(value.reduce("min"), 0)
    scale = (maximum(value.reduce("max"), 0) - low) / 255
    gain = select(scale > 1e-36, 1 / scale, 0)
    zero = round_even(minimum(maximum(-128, -128 - low * gain), 127))
    stores, unrounded = store(scales, scale) + store(zeros, zero.cast(I32).cast(I8)), fma(value, gain, zero)
    stores += store(rows, round_even(minimum(maximum(-128, unrounded), 127)).cast(I32).cast(I8))
    axes = tuple(range(len(source.shape) - rank, len(source.shape)))
    return Reduction(source.shape, stores, axes), rows, scales, zeros
