"""The Fourier transform."""

from __future__ import annotations

from typing import Any

import numpy as np

from neurun.ir.graph import Node
from neurun.ir.tensor import C64, F32, F64, Shape
from neurun.ops.base.movement import Bounds, counted, exactly, stored_like
from neurun.ops.base.operator import Operator, require


class Rfft2d(Operator, name="RFFT2D", code=131, tag=105, inputs=2, types=(F32,)):
    """The last two axes are cropped or padded with zeros to the lengths in the second input."""

    def infer(self, node: Node) -> list[Shape]:
        source = node.inputs[0]
        require(source.rank >= 2, f"{source} must have at least two axes")
        require(node.output.dtype == C64, "its output must be complex64")
        height, width = counted(node.inputs[1], 2)
        require(height > 0 and width > 0, f"its lengths, {height} and {width}, must be positive")
        return [(*source.shape[:-2], height, width // 2 + 1)]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        if not arrays[0].size:
            return np.zeros(node.output.shape, C64)
        return np.fft.rfft2(arrays[0].astype(F64), arrays[1].reshape(-1).tolist()).astype(C64)

    def input_range(self, node: Node, position: int) -> Bounds:
        height, width = stored_like(node)[-2:]
        return exactly([max(height, 1), max(2 * width - 2, 1)], node.inputs[1]) if position else None
