"""Operators that move blocks of an image between its spatial axes and its channels or batch."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from neurun.ir.expr import scalar
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive, assign
from neurun.ir.tensor import Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.common import require_rank, require_same_type
from neurun.ops.base.movement import Bounds, Rearrangement, blank, exactly, sizes
from neurun.ops.base.operator import Operator, option, require
from neurun.ops.movement.padding import (
    Margins,
    interior_of,
    pad,
    padded_array,
    padded_shape,
    read_margins,
    shrinking,
)

_SWAP_BLOCK_AXES = (0, 1, 3, 2, 4, 5)


class DepthBlocks(Rearrangement, scale_rule="kept"):
    block_size: int = option(0, "int32", default=0)

    def divided(self, source: Tensor) -> Shape:
        """The operand's shape as six axes, of which the third and fourth change places."""
        raise NotImplementedError

    def checked_axes(self, node: Node) -> Shape:
        source = node.inputs[0]
        require_rank(source, 4)
        require(self.block_size > 0, "its block size must be positive")
        return self.divided(source)

    def source(self, node: Node) -> View:
        return View.of(node.inputs[0], self.checked_axes(node)).transpose(_SWAP_BLOCK_AXES)

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return (
            arrays[0].reshape(self.checked_axes(node)).transpose(_SWAP_BLOCK_AXES).reshape(node.output.shape)
        )


class SpaceToDepth(DepthBlocks, name="SPACE_TO_DEPTH", code=26, tag=19):
    def divided(self, source: Tensor) -> Shape:
        (batch, height, width, channels), block = source.shape, self.block_size
        require(height % block == width % block == 0, f"blocks of {block} do not divide {source}")
        return batch, height // block, block, width // block, block, channels

    def output_shape(self, node: Node) -> Iterable[int]:
        batch, rows, block, columns, _, channels = self.checked_axes(node)
        return batch, rows, columns, block * block * channels


class DepthToSpace(DepthBlocks, name="DEPTH_TO_SPACE", code=5, tag=94):
    def divided(self, source: Tensor) -> Shape:
        *leading, channels = source.shape
        block = self.block_size
        require(
            channels % block**2 == 0, f"the channels of {source} do not make blocks of {block} by {block}"
        )
        return *leading, block, block, channels // block**2

    def output_shape(self, node: Node) -> Iterable[int]:
        batch, rows, columns, block, _, channels = self.checked_axes(node)
        return batch, rows * block, columns * block, channels


class BatchBlocks(Operator, inputs=3, scale_rule="kept"):
    """Relates a padded image to the batch in which each position of a block is a sample of its own."""

    def geometry(self, node: Node) -> tuple[Shape, Margins]:
        """The block, and the margins of every axis of the image."""
        source = node.inputs[0]
        require_same_type(source, node.output)
        block = sizes(node.inputs[1])
        require(0 not in block and len(block) < source.rank, f"blocks of {list(block)} do not fit {source}")
        return block, [(0, 0), *read_margins(node.inputs[2], len(block))] + [(0, 0)] * (
            source.rank - len(block) - 1
        )

    def as_batch(self, image: Tensor, block: Shape) -> View:
        """The padded image's elements, in the order that they have in the batch."""
        view = View.of(image)
        for axis, size in reversed(list(enumerate(block, 1))):
            view = view.split(axis, (image.shape[axis] // size, size))
        inner = range(2, 2 * len(block) + 1, 2)
        return view.transpose([*inner, *(axis for axis in range(len(view.shape)) if axis not in inner)])

    def phases(self, block: Shape, batch: int) -> Iterable[tuple[tuple[slice, ...], slice]]:
        """For each position of a block, where it lies in the padded image and in the batch."""
        for number, phase in enumerate(np.ndindex(block)):
            steps = (slice(start, None, size) for start, size in zip(phase, block, strict=True))
            yield (slice(None), *steps), slice(number * batch, (number + 1) * batch)

    def input_range(self, node: Node, position: int) -> Bounds:
        return [None, (1, 1), (0, 0)][position]


class SpaceToBatchND(BatchBlocks, name="SPACE_TO_BATCH_ND", code=38, tag=25):
    def infer(self, node: Node) -> list[Shape]:
        block, margins = self.geometry(node)
        batch, *rest = padded_shape(node.inputs[0].shape, margins)
        for axis, size in enumerate(block):
            require(rest[axis] % size == 0, f"blocks of {size} do not divide a padded axis of {rest[axis]}")
            rest[axis] //= size
        return [(batch * math.prod(block), *rest)]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        block, margins = self.geometry(node)
        image = padded_array(arrays[0], margins, blank(node.output))
        result = np.empty(node.output.shape, image.dtype)
        for in_image, in_batch in self.phases(block, len(image)):
            result[in_batch] = image[in_image]
        return result

    def lower(self, node: Node) -> Iterable[Primitive]:
        block, margins = self.geometry(node)
        source = image = node.inputs[0]
        if any(map(sum, margins)):
            image = Tensor(padded_shape(source.shape, margins), source.dtype)
            yield from pad(source, image, margins, scalar(blank(node.output), source.dtype))
        batched = self.as_batch(image, block)
        yield assign(View.of(node.output, batched.shape), batched)

    def input_range(self, node: Node, position: int) -> Bounds:
        source, block, margins = node.inputs
        if position != 2 or block.data is None:
            return super().input_range(node, position)
        pairs = zip(source.shape[1:], sizes(block), strict=False)
        return exactly([(0, -extent % max(size, 1)) for extent, size in pairs], margins)


class BatchToSpaceND(BatchBlocks, name="BATCH_TO_SPACE_ND", code=37, tag=24):
    def _uncropped(self, source: Tensor, block: Shape) -> Shape:
        batch, *rest = source.shape
        require(batch % math.prod(block) == 0, f"blocks of {list(block)} do not divide a batch of {batch}")
        spatial = (extent * size for extent, size in zip(rest, block, strict=False))
        return batch // math.prod(block), *spatial, *rest[len(block) :]

    def infer(self, node: Node) -> list[Shape]:
        block, crops = self.geometry(node)
        whole = self._uncropped(node.inputs[0], block)
        shape = padded_shape(whole, [(-before, -after) for before, after in crops])
        require(min(shape) >= 0, f"the crops {crops} are larger than the image {list(whole)}")
        return [shape]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        block, crops = self.geometry(node)
        image = np.empty(self._uncropped(node.inputs[0], block), arrays[0].dtype)
        for in_image, in_batch in self.phases(block, len(image)):
            image[in_image] = arrays[0][in_batch]
        return image[interior_of(image, crops)]

    def lower(self, node: Node) -> Iterable[Primitive]:
        (block, crops), source = self.geometry(node), node.inputs[0]
        cropped = any(map(sum, crops))
        image = Tensor(self._uncropped(source, block), source.dtype) if cropped else node.output
        batched = self.as_batch(image, block)
        yield assign(batched, View.of(source, batched.shape))
        if cropped:
            yield assign(node.output, shrinking(View.of(image), crops)[-1])
