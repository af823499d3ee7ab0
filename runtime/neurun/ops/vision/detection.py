"""Non-maximum suppression, alone and as the last step of an SSD detector."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from neurun.ir.graph import Node
from neurun.ir.tensor import F32, F64, I32, Shape, Tensor
from neurun.ops.base.arrays import real_values
from neurun.ops.base.common import all_per_tensor, require_real
from neurun.ops.base.movement import Bounds, counted
from neurun.ops.base.operator import Operator, option, require

BoxesAt = Callable[[np.ndarray], np.ndarray]
"""Decodes the boxes of some anchors."""

_CHUNK = 48  # Boxes that are compared at once. Most detectors have their answer within the first chunk.


def intersection_over_union(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersection over union of each pair of (ymin, xmin, ymax, xmax); 0 where either has no area."""
    one, other = first.T[:, :, None], np.ascontiguousarray(second.T)[:, None]
    sides = np.maximum(np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2]), 0)
    shared = sides[0] * sides[1]
    area, other_area = ((each[2] - each[0]) * (each[3] - each[1]) for each in (one, other))
    return np.divide(shared, area + other_area - shared, out=np.zeros_like(shared), where=shared > 0)


def _best_first(scores: np.ndarray) -> np.ndarray:
    return np.argsort(-scores if scores.dtype.kind == "f" else ~scores, kind="stable")


def _greedy(
    order: np.ndarray, boxes_at: BoxesAt, clash: Callable[[np.ndarray], np.ndarray], most: int
) -> np.ndarray:
    """Takes each box in turn whose overlaps with those already taken do not clash."""
    chosen = order[:0]
    while order.size and len(chosen) < most:
        candidates, order = np.concatenate([chosen, order[:_CHUNK]]), order[_CHUNK:]
        boxes, before = boxes_at(candidates), len(chosen)
        clashes = clash(intersection_over_union(boxes, boxes[before:]))
        covered, kept = np.logical_or.reduce(clashes[:before]), list(range(before))
        for column, row in enumerate(range(before, len(candidates))):
            if not covered[column]:
                kept.append(row)
                if len(kept) == most:
                    return candidates[kept]
                covered |= clashes[row]
        chosen = candidates[kept]
        if order.size and 0 < len(chosen) - before < _CHUNK // 4:
            # The boxes are crowded, so it pays to strike out at once all that the new ones cover.
            order = order[~clash(intersection_over_union(boxes[kept[before:]], boxes_at(order))).any(0)]
    return chosen


def suppress(
    candidates: np.ndarray,
    scores: np.ndarray,
    boxes: np.ndarray,
    limit: int,
    survives: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> list[int]:
    """Takes the best candidate again and again, keeping the others that survive their overlap with it."""
    taken: list[int] = []
    while len(candidates) and len(taken) != limit:
        taken.append(best := candidates[scores[candidates].argmax()])
        others = candidates[candidates != best]
        candidates = others[survives(others, intersection_over_union(boxes[[best]], boxes[others])[0])]
    return taken


def _padded(values: Any, tensor: Tensor) -> np.ndarray:
    """An output whose first elements are these, and whose rest is zero."""
    result = np.zeros(tensor.size, tensor.dtype)
    result[: np.size(values)] = np.ravel(values)
    return result.reshape(tensor.shape)


class NonMaxSuppression(Operator, types=(F32,)):
    """Inputs: boxes, scores, the most to select, the overlap and score thresholds, and in V5 a sigma."""

    def infer(self, node: Node) -> list[Shape]:
        boxes, scores, most, *settings = node.inputs
        require(scores.rank == 1 and boxes.shape == (scores.size, 4), f"{boxes} and {scores} do not pair up")
        require(
            all(each.dtype == F32 for each in (scores, *settings, *node.outputs[1:-1]))
            and all(each.size == 1 for each in settings),
            "its scores must be float32, and each threshold one float32",
        )
        require(node.output.dtype == node.outputs[-1].dtype == I32, "its indices and count must be int32")
        (count,) = counted(most, 1)
        require(count >= 0, f"it cannot select {count} boxes")
        return [*[(count,)] * (len(node.outputs) - 1), ()]

    def reference(self, node: Node, *arrays: Any) -> list[np.ndarray]:
        most_overlap, least_score, sigma = (*(each.flat[0] for each in arrays[3:]), F32.type(0))[:3]
        require(sigma >= 0, f"its sigma, {sigma}, is negative")
        boxes, scores, most = arrays[0], arrays[1].copy(), node.output.size
        (passing,) = (scores > least_score).nonzero()

        def boxes_at(rows: np.ndarray) -> np.ndarray:
            """Corners come in any order. Each coordinate is made contiguous, for speed."""
            one, other = boxes.take(rows, 0).T.reshape(2, 2, -1)
            return np.concatenate([np.minimum(one, other, order="C"), np.maximum(one, other, order="C")]).T

        if sigma == 0:
            order = passing[_best_first(scores[passing])]
            chosen = _greedy(order, boxes_at, lambda overlaps: ~(overlaps < most_overlap), most).tolist()
        else:

            def decay(others: np.ndarray, overlaps: np.ndarray) -> np.ndarray:
                scores[others] *= np.exp(-0.5 / sigma * overlaps * overlaps)
                return (overlaps < most_overlap) & (scores[others] > least_score)

            chosen = suppress(passing, scores, boxes_at(np.arange(len(scores))), most, decay)
        results = [chosen, scores[chosen]][: len(node.outputs) - 1]
        return list(map(_padded, [*results, len(chosen)], node.outputs))

    def input_range(self, node: Node, position: int) -> Bounds:
        count = node.output.size if node.output.size > 1 else node.inputs[1].size
        return {2: (count, count), 5: (0, 1)}.get(position)


class NonMaxSuppressionV4(
    NonMaxSuppression, name="NON_MAX_SUPPRESSION_V4", code=120, tag=95, inputs=5, outputs=2
):
    pass


class NonMaxSuppressionV5(
    NonMaxSuppression, name="NON_MAX_SUPPRESSION_V5", code=121, tag=96, inputs=6, outputs=3
):
    pass


class DetectionPostProcess(Operator, name="TFLite_Detection_PostProcess", inputs=3, outputs=4):
    """Inputs: box codes, class scores, anchors. Outputs: boxes, classes, scores and their count."""

    max_detections: int = option(None, "int32", default=0)
    max_classes_per_detection: int = option(None, "int32", default=0)
    detections_per_class: int = option(None, "int32", default=100)
    use_regular_nms: bool = option(None, "bool", default=False)
    nms_score_threshold: float = option(None, "float32", default=0.0)
    nms_iou_threshold: float = option(None, "float32", default=0.0)
    num_classes: int = option(None, "int32", default=0)
    y_scale: float = option(None, "float32", default=0.0)
    x_scale: float = option(None, "float32", default=0.0)
    h_scale: float = option(None, "float32", default=0.0)
    w_scale: float = option(None, "float32", default=0.0)

    def infer(self, node: Node) -> list[Shape]:
        codes, scores, anchors = node.inputs
        require_real(*node.inputs)
        require(
            all_per_tensor(each for each in node.inputs if each.dtype.kind != "f"),
            "it needs one scale a tensor",
        )
        require(all(each.dtype == F32 for each in node.outputs), "its outputs must be float32")
        require(
            codes.rank == scores.rank == 3
            and codes.shape[:2] == scores.shape[:2]
            and codes.shape[2] >= 4
            and anchors.shape == (codes.shape[1], 4),
            f"{codes}, {scores} and {anchors} do not describe the same boxes",
        )
        require(
            self.num_classes > 0 and scores.shape[2] - self.num_classes in (0, 1),
            f"{scores} does not score {self.num_classes} classes, with or without a background",
        )
        require(
            min(self.max_detections, self.max_classes_per_detection, self.detections_per_class) > 0,
            "its limits on detections must be positive",
        )
        require(0 < self.nms_iou_threshold <= 1, "its overlap threshold must be above 0 and at most 1")
        batch, rows = codes.shape[0], self.max_detections * self.max_classes_per_detection
        return [(batch, rows, 4), (batch, rows), (batch, rows), (batch,)]

    def _decoded(self, node: Node, codes: np.ndarray, anchors: np.ndarray, rows: np.ndarray) -> np.ndarray:
        codes, anchors = real_values(node.inputs[0], codes[rows]), real_values(node.inputs[2], anchors[rows])
        scaled = codes[:, :4] / np.array(
            [self.y_scale, self.x_scale, self.h_scale, self.w_scale], F32
        ).astype(F64)
        centres = (scaled[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(F32)
        halves = (0.5 * np.exp(scaled[:, 2:]) * anchors[:, 2:]).astype(F32)
        return np.concatenate([centres - halves, centres + halves], 1)

    def _suppressed(self, boxes_at: BoxesAt, tensor: Tensor, stored: np.ndarray, most: int) -> np.ndarray:
        """The anchors of the best boxes that do not overlap a better one."""
        passing = np.count_nonzero(real_values(tensor, stored) >= F32.type(self.nms_score_threshold))
        limit = F32.type(self.nms_iou_threshold)
        return _greedy(_best_first(stored)[:passing], boxes_at, lambda overlaps: overlaps > limit, most)

    def _detect(
        self, boxes_at: BoxesAt, tensor: Tensor, stored: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """The anchor and class of each row of the result, and the number of detections."""
        if self.use_regular_nms:
            found = [self._suppressed(boxes_at, tensor, each, self.detections_per_class) for each in stored.T]
            anchors, classes = np.concatenate(found), np.arange(len(found)).repeat(list(map(len, found)))
            best = _best_first(stored[anchors, classes])[: self.max_detections]
            return anchors[best], classes[best], len(best)
        anchors = self._suppressed(boxes_at, tensor, stored.max(1), self.max_detections)
        ranked = _best_first(stored[anchors])[:, : self.max_classes_per_detection]
        return anchors.repeat(ranked.shape[1]), ranked.reshape(-1), len(anchors)

    def reference(self, node: Node, *arrays: Any) -> list[np.ndarray]:
        results = [np.zeros(each.shape, F32) for each in node.outputs]
        for sample, (codes, scores) in enumerate(zip(arrays[0], arrays[1], strict=True)):
            boxes_at = functools.partial(self._decoded, node, codes, arrays[2])
            scores = scores[:, -self.num_classes :]
            found, classes, results[3][sample] = self._detect(boxes_at, node.inputs[1], scores)
            rows = np.arange(len(found))
            if not self.use_regular_nms and self.num_classes < self.max_classes_per_detection:
                # Each detection has its full share of rows, even with too few classes to fill them.
                rows = rows // self.num_classes * self.max_classes_per_detection + rows % self.num_classes
            results[0][sample, rows], results[1][sample, rows] = boxes_at(found), classes
            results[2][sample, rows] = real_values(node.inputs[1], scores[found, classes])
        return results
