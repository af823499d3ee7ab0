"""Chooses scales and roundings that keep a layer's outputs close, and not only its weights."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from neurun.compiler.graph.blas import numpy_settings
from neurun.ir.tensor import F16, F32, U32, Quantization, Shape
from neurun.quantization.schemes import Grid, rounded

SPAN = 512  # Inputs that make up for each other. Time and memory grow with it, and then linearly.
MOST_ROWS = 1024  # Taken from one sample.
SHRINKAGES = np.linspace(1.1, 0.8, 7, dtype=F32)  # Of a block's scale, from that which just covers it.
NEIGHBOUR_CORRELATION, SQUARED_MEAN = 0.5, 0.1  # Modest, so that little is lost where they are wrong.
CHUNK = 1 << 16  # Weights whose scales are searched at once, so that they stay in the cache.


class InputMoments:
    """Sums of x xᵀ over the rows or patches x that a layer multiplies, in diagonal blocks of `SPAN`.

    A patch has its taps last, since neighbouring pixels are the most alike.
    """

    def __init__(self, window: Shape, dilations: Shape) -> None:
        *self._taps, self._depth = window
        self._dilations = dilations
        length = math.prod(window)
        self.spans = [slice(start, min(start + SPAN, length)) for start in range(0, length, SPAN)]
        self.blocks = [np.zeros((each.stop - each.start,) * 2, F32) for each in self.spans]
        self.rows = 0

    def add(self, source: np.ndarray) -> None:
        if not source.size:
            return
        patches = self._patches(source) if self._taps else source.reshape(-1, self._depth)
        positions = patches.shape[: -1 - len(self._taps)]
        count = math.prod(positions)
        chosen = np.random.default_rng(self.rows).choice(count, min(count, MOST_ROWS), replace=False)
        rows = patches[np.unravel_index(chosen, positions)].reshape(len(chosen), -1)
        self.rows += len(rows)
        with numpy_settings():
            for span, block in zip(self.spans, self.blocks, strict=True):
                block += rows[:, span].T @ rows[:, span]

    def assume(self) -> None:
        """In place of samples: inputs share a mean, as after a ReLU, and near pixels are alike."""
        taps = np.indices(self._taps or [1]).reshape(len(self._taps) or 1, -1).T
        alike = NEIGHBOUR_CORRELATION ** np.linalg.norm(taps[:, None] - taps, axis=-1)
        for span, block in zip(self.spans, self.blocks, strict=True):
            channel, tap = np.divmod(np.arange(span.start, span.stop), len(taps))
            block += (channel[:, None] == channel) * alike[np.ix_(tap, tap)] + SQUARED_MEAN
        self.rows = MOST_ROWS

    def _patches(self, images: np.ndarray) -> np.ndarray:
        """At every pixel: strides and padding hardly change the statistics."""
        reaches = [(taps - 1) * step for taps, step in zip(self._taps, self._dilations, strict=True)]
        padded = np.pad(images, [(0, 0), *((each // 2, each - each // 2) for each in reaches), (0, 0)])
        windows = sliding_window_view(padded, tuple(each + 1 for each in reaches), (1, 2))
        return windows[..., :: self._dilations[0], :: self._dilations[1]]


def _damped_blocks(moments: Sequence[InputMoments]) -> list[np.ndarray]:
    """Few rows say little about how the inputs go together, so they leave a block nearer the identity."""
    rows, result = sum(each.rows for each in moments), []
    for parts in zip(*(each.blocks for each in moments), strict=True):
        block = np.sum(parts, 0, float)
        identity, power = np.eye(len(block)), block.diagonal().mean()
        if np.isfinite(block).all() and power > 0:
            result.append(block / power + identity * (0.01 + 0.1 * len(block) / rows))
        else:
            result.append(identity)
    return result


def compensated(
    weights: np.ndarray, quantization: Quantization, grid: Grid, moments: Sequence[InputMoments]
) -> np.ndarray:
    """Rounds one input's weights at a time, and moves the rest to cancel that error in the output.

    This is GPTQ (Frantar et al., 2022), in the form with one factorisation (Chee et al., 2023).
    """
    scales = np.broadcast_to(quantization.spread(weights.ndim)[0], weights.shape)
    taps_last = np.moveaxis(weights, -1, 1)
    values, scales = (each.reshape(len(weights), -1).T for each in (taps_last, np.moveaxis(scales, -1, 1)))
    stored = np.empty(values.shape, grid.dtype)
    with numpy_settings():
        for span, block in zip(moments[0].spans, _damped_blocks(moments), strict=True):
            order = np.argsort(block.diagonal(), kind="stable")  # The strongest inputs are rounded first.
            factor = np.linalg.cholesky(block[np.ix_(order, order)])
            feedback = np.ascontiguousarray((factor / factor.diagonal()).T, F32)
            exact, units = values[span][order], scales[span][order]
            errors = np.empty_like(exact)
            for at in reversed(range(len(order))):
                target = exact[at] + feedback[at, at + 1 :] @ errors[at + 1 :]
                stored[span.start + order[at]] = whole = rounded(target / units[at]).clip(*grid.limits)
                errors[at] = exact[at] - whole * units[at]
    return np.ascontiguousarray(np.moveaxis(stored.T.reshape(taps_last.shape), 1, -1))


def block_scales(
    weights: np.ndarray, grid: Grid, block: int, moments: Sequence[InputMoments]
) -> Quantization:
    """For each block the scale of least squared error, where strong inputs count for more."""
    importance = np.ones(weights.shape[1], F32)
    if moments:
        importance[:] = np.concatenate([each.diagonal() for each in _damped_blocks(moments)])
    low, high = grid.limits
    chosen = []
    for rows in np.array_split(weights, min(len(weights), -(-weights.size // CHUNK))):
        blocks = rows.reshape(len(rows), -1, block)
        covering = np.maximum(blocks.min(-1) / low, blocks.max(-1) / high)
        candidates = _storable(np.multiply.outer(SHRINKAGES, covering))
        errors = np.rint(blocks / candidates[..., None]).clip(low, high) * candidates[..., None] - blocks
        losses = np.einsum("crbk,crbk,bk->crb", errors, errors, importance.reshape(-1, block))
        chosen.append(np.take_along_axis(candidates, losses.argmin(0)[None], 0)[0])
    return Quantization.of(np.concatenate(chosen), block=block)


def _storable(scales: np.ndarray) -> np.ndarray:
    """The file holds a block's scale as a positive float16, and XNNPACK cuts it to a bfloat16."""
    cut = (scales.view(U32) & 0xFFFF0000).view(F32)
    return np.maximum(cut.astype(F16), np.finfo(F16).smallest_subnormal).astype(F32)
