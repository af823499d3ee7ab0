"""Sparse constants: each dimension, and each dimension of a block, is dense or in compressed rows."""

from __future__ import annotations

import numpy as np

from neurun.errors import ModelError
from neurun.frontend.circle.flat import Table
from neurun.frontend.circle.schema import SPARSE_INDEX_TYPES, DimensionMetadataSlot, SparsityParametersSlot
from neurun.ir.tensor import I64, Shape
from neurun.ir.view import dense_strides


def _check(condition: object) -> None:
    if not condition:
        raise ModelError("its sparsity tables do not fit its shape")


def _indices(level: Table, type_slot: int, slot: int) -> np.ndarray:
    kind, vector = SPARSE_INDEX_TYPES.get(level.scalar(type_slot, "uint8")), level.table(slot)
    if kind is None or vector is None:
        raise ModelError("a sparse dimension has no indices")
    return vector.array(0, kind).astype(I64)


def stored_positions(sparsity: Table, shape: Shape) -> np.ndarray:
    """Where each stored value lies in the flat dense tensor."""
    order = sparsity.ints(SparsityParametersSlot.TRAVERSAL_ORDER)
    blocked = sparsity.ints(SparsityParametersSlot.BLOCK_MAP)
    levels = sparsity.tables(SparsityParametersSlot.DIM_METADATA)
    _check(sorted(order) == list(range(len(shape) + len(blocked))) and len(levels) == len(order))
    extents, strides = list(shape), list(dense_strides(shape))
    for inner, axis in enumerate(blocked, len(shape)):
        block = levels[order.index(inner)].scalar(DimensionMetadataSlot.DENSE_SIZE, "int32")
        _check(0 <= axis < len(shape) and block > 0 and extents[axis] % block == 0)
        extents.append(block)
        strides.append(strides[axis])
        extents[axis] //= block
        strides[axis] *= block

    positions = np.zeros(1, I64)
    for axis, level in zip(order, levels, strict=True):
        if not level.scalar(DimensionMetadataSlot.FORMAT, "int8"):
            positions = (positions[:, None] + np.arange(extents[axis]) * strides[axis]).reshape(-1)
            continue
        ends = _indices(
            level, DimensionMetadataSlot.ARRAY_SEGMENTS_TYPE, DimensionMetadataSlot.ARRAY_SEGMENTS
        )
        found = _indices(level, DimensionMetadataSlot.ARRAY_INDICES_TYPE, DimensionMetadataSlot.ARRAY_INDICES)
        counts = np.diff(ends)
        _check(len(ends) == len(positions) + 1 and ends[0] == 0 and ends[-1] == len(found))
        _check(((counts >= 0) & (counts <= extents[axis])).all())
        _check(((found >= 0) & (found < extents[axis])).all())
        positions = positions.repeat(counts) + found * strides[axis]
    return positions
