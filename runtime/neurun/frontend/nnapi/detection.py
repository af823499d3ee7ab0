"""NNAPI's region and detection operations, which circle lacks. They run on `reference`, in float32.

Boxes are (x1, y1, x2, y2). These classes set `name` themselves, so as to stay out of the table of operators.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun.formulas.floating import quantize
from neurun.ir.evaluate import evaluate
from neurun.ir.expr import constant
from neurun.ir.graph import Node
from neurun.ir.tensor import F32, Shape, Tensor
from neurun.ops.base.arrays import real_values
from neurun.ops.base.operator import Operator, option, require
from neurun.ops.vision.detection import suppress


def _sizes(role: str, tensor: Tensor, *pattern: int | None) -> Shape:
    """Checks a shape against a pattern, in which None is any extent."""
    fits = tensor.rank == len(pattern) and all(
        p in (None, n) for p, n in zip(pattern, tensor.shape, strict=True)
    )
    wanted = ", ".join("any" if extent is None else str(extent) for extent in pattern)
    require(fits, f"its {role} must have shape [{wanted}], not {list(tensor.shape)}")
    return tensor.shape


def _require_ordered(boxes: np.ndarray) -> None:
    require((boxes[..., :2] <= boxes[..., 2:]).all(), "each box must have x1 <= x2 and y1 <= y2")


def _require_batches(batches: np.ndarray, count: int) -> None:
    require(((batches >= 0) & (batches < count)).all(), f"each batch index must be from 0 to {count - 1}")


def _stored(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    if not tensor.quantization:
        return values.astype(tensor.dtype)
    return evaluate(quantize(constant(values.astype(F32)), tensor.quantization, tensor.dtype)).reshape(
        values.shape
    )


class InFloat(Operator):
    def compute(self, *arrays: Any) -> Sequence[np.ndarray]:
        raise NotImplementedError

    def reference(self, node: Node, *arrays: Any) -> list[np.ndarray]:
        results = self.compute(*map(real_values, node.inputs, arrays))
        return list(map(_stored, results, node.outputs))


class Selecting(InFloat):
    """Its outputs have a row for each box that it selects."""

    def shapes_of_result(self, node: Node) -> list[Shape]:
        return [each.shape for each in self.reference(node, *(each.value for each in node.inputs))]


class RegionPooling(InFloat, inputs=3):
    height: int = option(None, "int32", default=1)
    width: int = option(None, "int32", default=1)
    height_ratio: float = option(None, "float32", default=1.0)  # Of the original image to the feature map.
    width_ratio: float = option(None, "float32", default=1.0)

    def pool(self, image: np.ndarray, box: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def infer(self, node: Node) -> list[Shape]:
        *_, channels = _sizes("feature map", node.inputs[0], None, None, None, None)
        count, _ = _sizes("boxes", node.inputs[1], None, 4)
        _sizes("batch indices", node.inputs[2], count)
        require(self.height_ratio > 0 and self.width_ratio > 0, "its ratios must be positive")
        return [(count, self.height, self.width, channels)]

    def compute(self, *arrays: Any) -> list[np.ndarray]:
        images, boxes, batches = arrays
        _require_batches(batches, len(images))
        _require_ordered(boxes)
        boxes = boxes * (1 / np.array([self.width_ratio, self.height_ratio] * 2, F32))
        inside = (boxes >= 0) & (boxes <= images.shape[2:0:-1] * 2)
        require(inside.all(), "each box must lie inside the feature map")
        pooled = [self.pool(images[batch], box) for batch, box in zip(batches, boxes, strict=True)]
        return [np.array(pooled, F32).reshape(len(boxes), self.height, self.width, images.shape[3])]


def _sampling(start: float, end: float, cells: int, samples: int, extent: int) -> np.ndarray:
    """The (cells, extent) weights that average each cell's evenly spaced, linearly interpolated samples."""
    step = max(end - start, 1) / cells
    samples = samples or math.ceil(step)
    points = np.minimum(start + (np.arange(cells * samples) + 0.5) * step / samples, extent - 1)
    weights = np.maximum(1 - abs(points[:, None] - np.arange(extent)), 0)
    return weights.reshape(cells, samples, extent).mean(1)


class RoiAlign(RegionPooling):
    name = "ROI_ALIGN"
    height_samples: int = option(None, "int32", default=0)  # For each cell; 0 takes one for each pixel.
    width_samples: int = option(None, "int32", default=0)

    def pool(self, image: np.ndarray, box: np.ndarray) -> np.ndarray:
        down = _sampling(box[1], box[3], self.height, self.height_samples, image.shape[0])
        across = _sampling(box[0], box[2], self.width, self.width_samples, image.shape[1])
        rows, columns = down.any(0), across.any(0)
        return across[:, columns] @ np.tensordot(down[:, rows], image[np.ix_(rows, columns)], 1)


def _bins(first: int, last: int, cells: int) -> list[slice]:
    edges = np.float32(last - first + 1) / cells * np.arange(cells + 1, dtype=F32) + first
    return [slice(math.floor(edges[cell]), math.ceil(edges[cell + 1])) for cell in range(cells)]


class RoiPooling(RegionPooling):
    name = "ROI_POOLING"

    def pool(self, image: np.ndarray, box: np.ndarray) -> np.ndarray:
        left, top, right, bottom = (math.floor(edge + 0.5) for edge in box)
        cells = [image[y, x] for y in _bins(top, bottom, self.height) for x in _bins(left, right, self.width)]
        return np.array([cell.max((0, 1)) if cell.size else np.zeros(image.shape[2]) for cell in cells])


def _moved(boxes: np.ndarray, deltas: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
    """Applies (dx, dy, dw, dh) to boxes, and clips them to images of (height, width)."""
    _require_ordered(boxes)
    size = boxes[..., 2:] - boxes[..., :2]
    centre = (boxes[..., :2] + boxes[..., 2:]) / 2 + deltas[..., :2] * size
    reach = np.exp(deltas[..., 2:]) * size / 2
    return np.clip(np.concatenate([centre - reach, centre + reach], -1), 0, image_sizes[..., [1, 0, 1, 0]])


class AxisAlignedBboxTransform(InFloat, inputs=4):
    name = "AXIS_ALIGNED_BBOX_TRANSFORM"

    def infer(self, node: Node) -> list[Shape]:
        count, _ = _sizes("boxes", node.inputs[0], None, 4)
        require(
            _sizes("deltas", node.inputs[1], count, None)[1] % 4 == 0, "it needs four deltas for each class"
        )
        _sizes("batch indices", node.inputs[2], count)
        _sizes("image sizes", node.inputs[3], None, 2)
        return [node.inputs[1].shape]

    def compute(self, *arrays: Any) -> list[np.ndarray]:
        boxes, deltas, batches, image_sizes = arrays
        _require_batches(batches, len(image_sizes))
        by_class = deltas.reshape(len(deltas), deltas.shape[1] // 4, 4)
        return [_moved(boxes[:, None], by_class, image_sizes[batches, None]).reshape(deltas.shape)]


class BoxWithNmsLimit(Selecting, inputs=3, outputs=4):
    name = "BOX_WITH_NMS_LIMIT"
    score_threshold: float = option(None, "float32", default=0.0)
    limit: int = option(None, "int32", default=-1)  # For each image; negative for none.
    kernel: int = option(None, "int32", default=0)  # Hard, linear or Gaussian.
    iou_threshold: float = option(None, "float32", default=0.0)
    sigma: float = option(None, "float32", default=1.0)
    nms_threshold: float = option(None, "float32", default=0.0)

    def infer(self, node: Node) -> list[Shape]:
        count, classes = _sizes("scores", node.inputs[0], None, None)
        _sizes("boxes", node.inputs[1], count, 4 * classes)
        _sizes("batch indices", node.inputs[2], count)
        require(self.kernel in (0, 1, 2), f"its kernel must be 0, 1 or 2, not {self.kernel}")
        return self.shapes_of_result(node)

    def compute(self, *arrays: Any) -> list[np.ndarray]:
        scores, boxes, batches = arrays[0].flatten(), arrays[1].reshape(-1, 4), arrays[2]
        classes = arrays[0].shape[1]
        _require_ordered(boxes)

        def decay(others: np.ndarray, overlaps: np.ndarray) -> np.ndarray:
            if self.kernel == 2:
                scores[others] *= np.exp(-overlaps * overlaps / self.sigma)
            else:
                scores[others] *= np.where(overlaps < self.iou_threshold, 1, (1 - overlaps) * self.kernel)
            return scores[others] >= self.nms_threshold

        selected: list[int] = []
        for rows in np.split(np.arange(len(batches)), np.flatnonzero(np.diff(batches)) + 1):
            found = []
            for label in range(1, classes):  # Class 0 is the background.
                own = rows * classes + label
                found += suppress(own[scores[own] > self.score_threshold], scores, boxes, self.limit, decay)
            best = sorted(found, key=lambda each: -scores[each])[: self.limit if self.limit >= 0 else None]
            selected += sorted(best, key=lambda each: each % classes)
        chosen = np.array(selected, int)
        return [scores[chosen], boxes[chosen], chosen % classes, batches[chosen // classes]]


class GenerateProposals(Selecting, inputs=4, outputs=3):
    name = "GENERATE_PROPOSALS"
    height_ratio: float = option(None, "float32", default=1.0)
    width_ratio: float = option(None, "float32", default=1.0)
    limit_before: int = option(None, "int32", default=0)  # For each image; not positive for none.
    limit_after: int = option(None, "int32", default=0)
    iou_threshold: float = option(None, "float32", default=0.0)
    least_size: float = option(None, "float32", default=0.0)

    def infer(self, node: Node) -> list[Shape]:
        *grid, anchors = _sizes("scores", node.inputs[0], None, None, None, None)
        _sizes("deltas", node.inputs[1], *grid, 4 * anchors)
        _sizes("anchors", node.inputs[2], anchors, 4)
        _sizes("image sizes", node.inputs[3], grid[0], 2)
        return self.shapes_of_result(node)

    def compute(self, *arrays: Any) -> list[np.ndarray]:
        scores, deltas, anchors, image_sizes = arrays
        down, across = np.indices(scores.shape[1:3], F32)
        shifts = np.stack([across * self.width_ratio, down * self.height_ratio] * 2, -1)
        placed = (shifts[:, :, None] + anchors).reshape(-1, 4)
        boxes = _moved(placed, deltas.reshape(len(scores), len(placed), 4), image_sizes[:, None])
        scores = scores.reshape(boxes.shape[:2])
        selected = []
        for batch, (own_scores, own_boxes) in enumerate(zip(scores, boxes, strict=True)):
            best = np.argsort(-own_scores, kind="stable")[
                : self.limit_before if self.limit_before > 0 else None
            ]
            large = best[(own_boxes[best, 2:] - own_boxes[best, :2] > self.least_size).all(1)]
            taken = suppress(
                large, own_scores, own_boxes, self.limit_after or -1, lambda _, iou: iou < self.iou_threshold
            )
            selected += [(batch, each) for each in taken]
        batches, chosen = np.array(selected, int).reshape(-1, 2).T
        return [scores[batches, chosen], boxes[batches, chosen], batches]


def _refined_peak(grid: np.ndarray) -> tuple[float, np.ndarray]:
    """The height and the (x, y) offset of the top of the quadratic that fits a 3 by 3 grid."""
    slope = np.array([grid[1, 2] - grid[1, 0], grid[2, 1] - grid[0, 1]]) / 2
    mixed = (grid[2, 2] - grid[2, 0] - grid[0, 2] + grid[0, 0]) / 4
    curvature = np.array([[grid[1] @ [1, -2, 1], mixed], [mixed, grid[:, 1] @ [1, -2, 1]]])
    straight = curvature[0, 0] * curvature[1, 1]
    if not abs(straight - mixed * mixed) >= 1e-5 * max(1, straight):
        return grid[1, 1], np.zeros(2)
    offset = -np.linalg.solve(curvature, slope)
    offset *= 1.5 / max(1.5, *abs(offset))
    return grid[1, 1] + slope @ offset + offset @ curvature @ offset / 2, offset


class HeatmapMaxKeypoint(InFloat, inputs=2, outputs=2):
    name = "HEATMAP_MAX_KEYPOINT"

    def infer(self, node: Node) -> list[Shape]:
        count, size, width, keypoints = _sizes("heatmaps", node.inputs[0], None, None, None, None)
        require(size == width >= 2, "its heatmaps must be square, and at least 2 by 2")
        _sizes("boxes", node.inputs[1], count, 4)
        return [(count, keypoints), (count, keypoints, 2)]

    def compute(self, *arrays: Any) -> list[np.ndarray]:
        heatmaps, boxes = arrays
        _require_ordered(boxes)
        count, size, _, keypoints = heatmaps.shape
        scores, places = np.empty((count, keypoints)), np.empty((count, keypoints, 2))
        for box, keypoint in np.ndindex(count, keypoints):
            heatmap = heatmaps[box, :, :, keypoint]
            y, x = divmod(int(heatmap.argmax()), size)
            scores[box, keypoint], offset = _refined_peak(np.pad(heatmap, 1, "reflect")[y : y + 3, x : x + 3])
            start, end = boxes[box].reshape(2, 2)
            places[box, keypoint] = start + (offset + np.array([x, y]) + 0.5) / size * (end - start)
        return [scores, places]
