"""The audio features that LiteRT has as custom operators."""

from __future__ import annotations

import numpy as np

from neurun.ir.graph import Node
from neurun.ir.tensor import F32, F64, I32, Shape
from neurun.limits import check_shape
from neurun.ops.base.common import require_rank, require_same_type
from neurun.ops.base.operator import Operator, option, require


class AudioSpectrogram(Operator, name="AudioSpectrogram", types=(F32,)):
    """From (samples, channels) to (channels, frames, frequencies), under a periodic Hann window."""

    window_size: int = option(None, "int32", default=0)
    stride: int = option(None, "int32", default=0)
    magnitude_squared: bool = option(None, "bool", default=False)

    @property
    def padded_size(self) -> int:
        return 1 << (self.window_size - 1).bit_length()

    def infer(self, node: Node) -> list[Shape]:
        (source,) = node.inputs
        require_rank(source, 2)
        require_same_type(source, node.output)
        require(self.window_size > 1 and self.stride > 0, "its window must span 2 samples, and move forward")
        samples, channels = source.shape
        return [
            (channels, max((samples - self.window_size) // self.stride + 1, 0), self.padded_size // 2 + 1)
        ]

    def reference(self, node: Node, samples: np.ndarray) -> np.ndarray:
        if not node.output.size:
            return np.empty(node.output.shape, F32)
        frames = np.lib.stride_tricks.sliding_window_view(samples.T, self.window_size, 1)[:, :: self.stride]
        magnitudes = np.abs(np.fft.rfft(frames * np.hanning(self.window_size + 1)[:-1], self.padded_size))
        return (magnitudes**2 if self.magnitude_squared else magnitudes).astype(F32)


def _mel(hertz: np.ndarray | int) -> np.ndarray:
    return 1127 * np.log1p(hertz / 700)


class Mfcc(Operator, name="Mfcc", inputs=2, types=(F32,)):
    """Mel-frequency cepstral coefficients, from squared magnitudes and the sample rate."""

    upper_frequency_limit: int = option(None, "int32", default=0)
    lower_frequency_limit: int = option(None, "int32", default=0)
    filterbank_channel_count: int = option(None, "int32", default=0)
    dct_coefficient_count: int = option(None, "int32", default=0)

    def infer(self, node: Node) -> list[Shape]:
        source, rate = node.inputs
        require_rank(source, 3)
        require_same_type(source, node.output)
        require(rate.size == 1 and rate.dtype == I32, f"its sample rate {rate} must be one int32")
        require(source.shape[2] > 1, f"{source} must have 2 frequencies or more")
        require(
            0 <= self.lower_frequency_limit < self.upper_frequency_limit, "its range of frequencies is empty"
        )
        bands, count = self.filterbank_channel_count, self.dct_coefficient_count
        require(0 < count <= bands, f"it cannot take {count} coefficients from {bands} bands")
        check_shape(f"the filter bank of {node}", (bands, max(bands, *source.shape)), F64.itemsize)
        return [(*source.shape[:2], count)]

    def input_range(self, node: Node, position: int) -> tuple[int, int] | None:
        return 2 * self.upper_frequency_limit, 4 * self.upper_frequency_limit

    def reference(self, node: Node, powers: np.ndarray, rate: np.ndarray) -> np.ndarray:
        lowest, highest, bands = (
            self.lower_frequency_limit,
            self.upper_frequency_limit,
            self.filterbank_channel_count,
        )
        require(rate.item() >= 2 * highest, f"a sample rate of {rate.item()} has no frequency of {highest}")
        spacing = rate.item() / 2 / (powers.shape[2] - 1)
        bins = np.arange(int(1.5 + lowest / spacing), int(highest / spacing) + 1)
        # Each band is a triangle that ends at the peaks of its neighbours.
        places = (_mel(bins * spacing) - _mel(lowest)) * (bands + 1) / (_mel(highest) - _mel(lowest))
        triangles = np.maximum(1 - np.abs(places[:, None] - np.arange(1, bands + 1)), 0)
        levels = np.log(np.maximum(np.sqrt(powers[..., bins].astype(F64)) @ triangles, 1e-12))
        angles = np.outer(np.arange(bands) + 0.5, np.arange(self.dct_coefficient_count)) * (np.pi / bands)
        return (levels @ np.cos(angles) * np.sqrt(2 / bands)).astype(F32)
