"""Each float answers to its own terms: awkward data and weights, a float64 oracle, and the rule itself.

Data is (..., depth): a row is a pixel or a token. Weights are (channels, *taps, depth).
"""

from typing import NamedTuple

import numpy as np

from neurun.ir.tensor import F32, F64

BOUND = 5e-5
OUTLIER = 1e6
LARGEST = float(np.finfo(F32).max)


def _outlier_channel(depth):
    return np.where(np.arange(depth) == 7 % depth, OUTLIER, 1)


def _with_spots(rng, array, values):
    """Each value lands on one element. The first and the last element are among them."""
    array = array.copy()
    places = [0, array.size - 1, *rng.integers(0, array.size, len(values) - 2)]
    array.flat[places] = values
    return array


def _with_rows(rng, array, values):
    rows = array.reshape(-1, array.shape[-1]).copy()
    rows[rng.integers(0, len(rows), len(values))] = np.array(values)[:, None]
    return rows.reshape(array.shape)


def _with_black_bars(array):
    array = array.copy()
    for axis in range(array.ndim - 1):
        extent = array.shape[axis]
        array.swapaxes(0, axis)[extent // 4 : extent // 4 + 2 * extent // 5] = 0
    return array


def data_families(rng, shape):
    """By name. The first three are ordinary."""
    normal, uniform, depth, each_row = (
        rng.standard_normal(shape),
        rng.random(shape),
        shape[-1],
        (*shape[:-1], 1),
    )
    diagonal = np.arange(normal.size // depth).reshape(each_row) % depth == np.arange(depth)
    fading = 10.0 ** np.linspace(0, -12, shape[-2])[:, None]
    families = {
        "gaussian": normal,
        "rectified": np.maximum(normal, 0),
        "uniform": uniform,
        "far from zero": normal + 1000,
        "zeros": np.zeros(shape),
        "black bars": _with_black_bars(uniform),
        "faint bars": _with_black_bars(normal) + 1e-5 * uniform,
        "sentinel pixels": _with_rows(rng, uniform, [65535, -9999, 1e10]),
        "sentinel elements": _with_spots(rng, normal, [1e4, -1e10, LARGEST, 300]),
        "outlier channel": normal * _outlier_channel(depth),
        "mild outlier channels": normal * 300.0 ** (rng.random(depth) < 0.05),
        "outlier rows": normal * OUTLIER ** (rng.random(each_row) < 0.05),
        "one-hot": rng.integers(0, depth, each_row) == np.arange(depth),
        "very sparse": normal * (rng.random(shape) < 0.02),
        "wide range": normal * 10.0 ** rng.uniform(-8, 8, shape),
        "falling spectrum": uniform * 10.0 ** np.linspace(0, -10, depth),
        "fading rows": normal * fading,
        "tiny": normal * 1e-25,
        "huge": normal * 1e28,
        "whole": rng.integers(0, 256, shape),
        "infinities": _with_spots(rng, normal, [np.inf, -np.inf, np.inf, -np.inf]),
        "an infinity in each row": np.where(diagonal[..., ::-1], np.inf, uniform),
        "NaN": _with_spots(rng, normal, [np.nan] * 3),
    }
    return {name: values.astype(F32) for name, values in families.items()}


def weight_families(rng, shape):
    """By name, the weights and a bias. The first two are dense and ordinary."""
    channels, depth = shape[0], shape[-1]
    normal, by_channel = rng.standard_normal(shape) / 8, (channels, *[1] * (len(shape) - 1))
    bias, none = rng.standard_normal(channels), np.zeros(channels)
    length = normal.size // channels
    distance = np.abs(np.arange(length) - np.linspace(0, length - 1, channels)[:, None]).reshape(shape)
    dead = np.where(np.arange(channels) % 5 == 1, 1e-12, np.arange(channels) % 5 != 3).reshape(by_channel)
    families = {
        "dense": (normal, none),
        "dense with a bias": (normal, bias),
        "pruned": (normal * (rng.random(shape) < 0.1), none),
        "banded": (np.maximum(1 - distance / (2 + length / 16), 0), none + 1e-10),
        "one-signed": (np.abs(normal), none),
        "whole": (rng.integers(-9, 10, shape), np.round(100 * bias)),
        "dead columns": (normal * dead, none),
        "dead inputs": (normal * (np.arange(depth) % 4 != 3), none),
        "matched to an outlier": (normal / np.where(dead == 1, _outlier_channel(depth), 1e12), none),
        "uneven taps": (normal * 1e-4 ** (rng.random((*shape[:-1], 1)) < 0.5), none),
        "infinite": (_with_spots(rng, normal, [np.inf, -np.inf, np.nan]), bias),
    }
    return {name: (weights.astype(F32), bias.astype(F32)) for name, (weights, bias) in families.items()}


def _alternating(shape):
    return (-1.0) ** np.arange(shape[-1])


def drifting_data(rng, shape):
    """Rounding errors add up, and do not cancel, where terms are equal or each too small to count."""
    swamped = np.ones(shape)
    swamped.flat[0] = 2**24
    flat = {f"all {value:.3f}": np.full(shape, value) for value in rng.random(4)}
    families = flat | {"uniform": rng.random(shape), "swamped": 0.9 * swamped}
    families["swamped, of both signs"] = 0.9 * swamped * _alternating(shape)
    return {name: values.astype(F32) for name, values in families.items()}


def drifting_weights(rng, shape):
    by_channel = rng.random((shape[0], *[1] * (len(shape) - 1)))
    families = {"equal": (np.broadcast_to(by_channel, shape), 0), "one-signed": (rng.random(shape), 1e7)}
    families["equal, of both signs"] = (by_channel * _alternating(shape), 0)
    return {name: (w.astype(F32), np.full(shape[0], bias, F32)) for name, (w, bias) in families.items()}


class Truth(NamedTuple):
    value: np.ndarray
    size: np.ndarray  # sum(|x * w|) + |bias|
    whole: bool  # Whether every term is a whole number.


def truth_of(sums, data, weights, bias=0.0):
    """`sums(data, weights)` adds up each element's own products, and no others."""
    data, weights, bias = operands = [np.asarray(each, F64) for each in (data, weights, bias)]
    with np.errstate(invalid="ignore"):
        value, size = sums(data, weights) + bias, sums(np.abs(data), np.abs(weights)) + np.abs(bias)
    return Truth(value, size, all(np.array_equal(each, np.round(each)) for each in operands))


def breach(actual, truth):
    """How a result breaks the rule, or None.

    The bound also keeps zeros zero, and sums of non-negative terms non-negative. Where the terms' sizes add
    up past float32, the order of a plain sum decides whether it overflows, so any result is right.
    """
    value, size, whole = truth
    assert (actual.shape, actual.dtype) == (value.shape, F32)
    with np.errstate(invalid="ignore"):
        allowed = BOUND * size * (size >= 2**24) if whole else BOUND * size
        close = (np.abs(actual - value) <= allowed) | (size > LARGEST)
    same = (actual == value) | (np.isnan(actual) & np.isnan(value))
    wrong = ~np.where(np.isfinite(value), close, same)
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    first = f"{actual[at]:.9g} for {value[at]:.9g}, with terms of {size[at]:.3g} in all"
    return f"{wrong.sum()} of {wrong.size} are wrong; at {at}, {first}"


def _tap_pairs(taps, near, far, strides, dilations):
    """For each tap of a SAME window: the positions on its near side that it joins to some on its far side."""
    for tap in np.ndindex(taps):
        sides = []
        for at, count, outputs, inputs, stride, dilation in zip(
            tap, taps, near, far, strides, dilations, strict=True
        ):
            padding = max((outputs - 1) * stride + (count - 1) * dilation + 1 - inputs, 0) // 2
            reached = np.arange(outputs) * stride + at * dilation - padding
            inside = (reached >= 0) & (reached < inputs)
            sides.append((np.flatnonzero(inside), reached[inside]))
        yield tap, *((slice(None), *np.ix_(*side)) for side in zip(*sides, strict=True))


def convolution_sums(data, weights, stride=1, dilation=1):
    """With SAME padding, which holds no terms. The shapes decide the groups."""
    (channels, *taps, depth), extents = weights.shape, data.shape[1:-1]
    groups, outputs = data.shape[-1] // depth, [-(-extent // stride) for extent in extents]
    sums = np.zeros((len(data), *outputs, channels))
    steps = [stride] * len(taps), [dilation] * len(taps)
    for tap, written, read in _tap_pairs(tuple(taps), outputs, extents, *steps):
        pixels, filters = data[read], weights[:, *tap].reshape(groups, -1, depth)
        products = pixels.reshape(-1, groups, depth).swapaxes(0, 1) @ filters.mT
        sums[written] += products.swapaxes(0, 1).reshape(*pixels.shape[:-1], channels)
    return sums


def transposed_sums(data, weights, stride):
    (channels, *taps, _), extents = weights.shape, data.shape[1:-1]
    outputs = [extent * stride for extent in extents]
    sums = np.zeros((len(data), *outputs, channels))
    for tap, read, written in _tap_pairs(
        tuple(taps), extents, outputs, [stride] * len(taps), [1] * len(taps)
    ):
        sums[written] += data[read] @ weights[:, *tap].T
    return sums


def matrix_sums(data, weights):
    return data @ weights.T
