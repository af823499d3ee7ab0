"""The operands of a float recurrent operator in NumPy, which its definition reads and updates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun.ir.graph import Node
from neurun.ir.tensor import ABSENT, F32, F64, I8, Tensor
from neurun.ops.base.common import quantization_of
from neurun.ops.base.dynamic_quantization import quantized_rows


def row_scales(weights: Tensor) -> np.ndarray:
    return np.broadcast_to(quantization_of(weights).scales, weights.shape[:1])


def is_hybrid(parts: Sequence[Tensor]) -> bool:
    """As in LiteRT, such weights multiply rows that are quantised to int8 during the run."""
    return all(part.dtype != F32 and part.data is not None for part in parts)


class OperandValues:
    def __init__(self, node: Node, arrays: Sequence[Any]) -> None:
        self._arrays = dict(zip(node.inputs, arrays, strict=True))
        self._joined: dict[tuple[Tensor, ...], np.ndarray] = {}

    def __getitem__(self, tensor: Tensor) -> np.ndarray:
        """Its real values in float64; zero if it is absent."""
        if tensor is ABSENT:
            return np.zeros(())
        array = self._arrays[tensor]
        return (array if tensor.dtype == F32 else (array.view(I8).T * row_scales(tensor)).T).astype(F64)

    def product(self, rows: np.ndarray, *parts: Tensor) -> np.ndarray:
        """Rows times matrices of (channels, depth), with the results side by side."""
        hybrid = is_hybrid(parts)
        if parts not in self._joined:
            matrices = [part.value.view(I8) if hybrid else self[part] for part in parts]
            self._joined[parts] = np.concatenate(matrices, dtype=F64)
        if not hybrid:
            return np.tensordot(rows, self._joined[parts].T, 1)
        quantized, scales = quantized_rows(rows.astype(F32), 1)
        return quantized @ self._joined[parts].T * scales * np.concatenate([*map(row_scales, parts)])

    def update(self, state: Tensor, final: np.ndarray) -> None:
        if state.variable:
            self._arrays[state][...] = final.reshape(state.shape)
