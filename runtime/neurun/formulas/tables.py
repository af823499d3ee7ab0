"""Tables of 8- and 16-bit functions, made by LiteRT's rules. They list results from the least input up."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from neurun.ir.expr import Expr, lookup
from neurun.ir.tensor import F32, F64, I16, I32, I64, Quantization, Tensor
from neurun.ir.view import View

Function = Callable[[np.ndarray], np.ndarray]


def every_value(dtype: np.dtype) -> np.ndarray:
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def entry(table: np.ndarray, index: Expr) -> Expr:
    return lookup(View(Tensor.constant(table), (), ()), index)


def round_half_away(values: np.ndarray) -> np.ndarray:
    wide = values.astype(F64)
    return np.trunc(wide + np.copysign(np.nextafter(0.5, 0), wide)).astype(values.dtype)


def saturate(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """NaN becomes the least value."""
    limits = np.iinfo(dtype)
    return np.fmin(np.fmax(values, limits.min), limits.max).astype(dtype)


def rounded_once(function: Function, places: np.ndarray) -> np.ndarray:
    """Through float64, so that a table does not depend on this machine's float32 routines."""
    return function(places.astype(F64)).astype(places.dtype)


@np.errstate(all="ignore")
def sampled(function: Function, source: Quantization, target: Quantization, dtype: np.dtype) -> np.ndarray:
    """The function at each value, rounded to the nearest step."""
    reals = (every_value(dtype).astype(F32) - source.zero_point) * source.scale
    unrounded = function(reals) * (1 / F32.type(target.scale))
    return saturate(round_half_away(unrounded) + target.zero_point, dtype)


@np.errstate(all="ignore")
def knots(
    function: Function, source: Quantization, target: Quantization, working: np.dtype = F32
) -> np.ndarray:
    """An int16 function at 513 even steps, each moved to share the error of the line to the next."""
    ends = np.array([-(2**15), 2**15 - 1], working)
    first, last = (ends - source.zero_point) * source.scale
    least, greatest = (ends - target.zero_point) * target.scale
    step, gain = (last - first) / 512, 2**16 / (greatest - least)
    places = np.append(first + np.arange(512, dtype=working) * step, last)
    exact = function(places) * gain
    ahead = function(first + np.arange(1, 513, dtype=working) * step) * gain
    middles = function(places[:-1] + step / 2) * gain
    values = round_half_away(exact)
    errors = round_half_away((ahead + values[:-1]) / 2) - round_half_away(middles)
    values[:-1] -= np.where(np.isfinite(errors), round_half_away(errors / 2), 0)
    return saturate(values, I16)


def interpolate(table: np.ndarray, value: Expr) -> Expr:
    """Reads `knots` at an int32 that holds an int16."""
    index = (value >> 7) + 256
    slope = entry(np.diff(table).astype(I32), index)
    return entry(table.astype(I32), index) + ((slope * (value & 127) + 64) >> 7)


def sigmoid16(scale: float, *, hyperbolic: bool) -> np.ndarray:
    """The logistic function, or tanh, of each int16 in Q0.15: lines between knots 1/24 or 1/48 apart."""
    gain, shift = scale * 3 * 4096, 0
    while gain <= 32767 / 2 and shift <= 30:
        gain, shift = gain * 2, shift + 1
    places = (every_value(I16).astype(I64) * int(gain) + (1 << shift >> 1)) >> shift
    bits = 8 if hyperbolic else 9
    knot, fraction = np.divmod(np.abs(places), 1 << bits)
    exact = 2**16 / (1 + np.exp(np.arange(513) / -48))
    bulge = exact[1::2] - (exact[:-1:2] + exact[2::2]) / 2
    heights = np.rint(exact[:-1:2] + bulge / 2).astype(I64)
    heights[-1] = 0xFFFF
    below, above = (heights.take(knot + side, mode="clip") for side in (0, 1))
    lines = (below << bits) + fraction * (above - below)
    if hyperbolic:
        rise = np.where(knot >= 255, 0xFFFF << 8, lines) - (1 << 23)
        return (np.where(places >= 0, rise + 128, 127 - rise) >> 8).astype(I16)
    rise = np.where(knot >= 255, 0x7FFF << 10, lines)
    return (np.where(places >= 0, rise + 512, (1 << 25) + 511 - rise) >> 10).astype(I16)
