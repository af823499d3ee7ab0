"""Generates the last step of an SSD detector, which is sequential and so is made of no primitive."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from neurun.backend.cpu.llvm.values import Index, Pointer, Value
from neurun.export.doubles import exp
from neurun.export.module import Routine
from neurun.ir.graph import Graph, Node
from neurun.ir.tensor import F32, F64, I32
from neurun.ops.vision.detection import DetectionPostProcess
from neurun.plan.backend import Backend, Control, Progress, Runner, Segment
from neurun.records import KernelInfo


class DetectionSegment(Segment):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.kernels = [KernelInfo("detection", (node.index,), 0) for node in graph.nodes]

    def load(self, control: Control) -> Runner:
        raise TypeError("it runs only in exported code")


class DetectionBackend(Backend):
    """Lets the planner set these operators apart from the kernels."""

    name = "detection"

    @property
    def device(self) -> str:
        return "exported code"

    def refusal(self, node: Node) -> str | None:
        if not isinstance(node.op, DetectionPostProcess):
            return "it is no detection post-process"
        if not all(t.dtype == F32 or (t.dtype.kind != "f" and t.dtype.itemsize <= 2) for t in node.inputs):
            return "its inputs are neither float32 nor quantised to 8 or 16 bits"
        return None

    def compile(self, graph: Graph, progress: Progress | None = None) -> Segment:
        return DetectionSegment(graph)


class Detector:
    """`DetectionPostProcess.reference` says what it computes."""

    def __init__(
        self, f: Routine, node: Node, operands: Sequence[Pointer], reserve: Callable[[int], Pointer]
    ) -> None:
        """`operands` has the inputs and then the outputs."""
        assert isinstance(node.op, DetectionPostProcess)
        self.f, self.node, self.op = f, node, node.op
        self.inputs, self.outputs = operands[:3], [each.of(F32) for each in operands[3:]]
        self.anchors = count = node.inputs[2].shape[0]
        self.boxes = reserve(16 * count).of(F32)
        self.best_scores, self.candidate_scores = (reserve(4 * count).of(F32) for _ in range(2))
        self.candidates = reserve(f.index.itemsize * count).of(f.index)

    def emit(self) -> None:
        f, (batch, rows) = self.f, self.node.outputs[1].shape
        for pointer, tensor in zip(self.outputs, self.node.outputs, strict=True):
            f.clear(pointer, tensor.nbytes)
        for sample in f.each(batch):
            self.sample, self.first_row, self.found = sample, sample * rows, f.variable(0)
            self._decode_those_that_pass()
            if self.op.use_regular_nms:
                self._detect_by_class()
            else:
                self._detect_by_anchor()
            self.outputs[3].at(self.sample).store(self.found.load().cast(I32))

    def _real(self, position: int, element: Index) -> Value:
        tensor = self.node.inputs[position]
        stored = self.inputs[position].of(tensor.dtype).at(element).load()
        if tensor.dtype == F32:
            return stored
        assert tensor.quantization
        return (stored.cast(I32) - int(tensor.quantization.zero_point)).cast(F32) * tensor.quantization.scale

    def _score(self, anchor: Index, label: Index) -> Value:
        columns = self.node.inputs[1].shape[2]
        return self._real(
            1, (self.sample * self.anchors + anchor + 1) * columns - self.op.num_classes + label
        )

    def _decode_those_that_pass(self) -> None:
        f, op = self.f, self.op
        for anchor in f.each(self.anchors):
            best = [f.constant(float("-inf"), F32)]
            for label in f.loop(op.num_classes, carry=best):
                score = self._score(anchor, label)
                # Where an anchor has one score for all its classes, any NaN rules it out.
                best[0] = (score.differs(score) & (not op.use_regular_nms)).choose(
                    score, best[0].maximum(score)
                )
            self.best_scores.at(anchor).store(best[0])
            for _ in f.when(best[0] >= op.nms_score_threshold):
                self._decode(anchor)

    def _decode(self, anchor: Index) -> None:
        op, start = self.op, (self.sample * self.anchors + anchor) * self.node.inputs[0].shape[2]
        scales = (float(F32.type(each)) for each in (op.y_scale, op.x_scale, op.h_scale, op.w_scale))
        codes = [self._real(0, start + at).cast(F64) / scale for at, scale in enumerate(scales)]
        for axis in (0, 1):
            middle, size = (self._real(2, anchor * 4 + at).cast(F64) for at in (axis, axis + 2))
            centre = (codes[axis] * size + middle).cast(F32)
            half = (exp(codes[axis + 2]) * 0.5 * size).cast(F32)
            self.boxes.at(anchor * 4 + axis).store(centre - half)
            self.boxes.at(anchor * 4 + axis + 2).store(centre + half)

    def _clash(self, first: Value, second: Value) -> Value:
        one, other = (self.boxes.at(anchor * 4).load(4).pieces(1) for anchor in (first, second))
        height, width = (
            (one[at + 2].minimum(other[at + 2]) - one[at].maximum(other[at])).maximum(0.0) for at in (0, 1)
        )
        area, other_area = ((box[2] - box[0]) * (box[3] - box[1]) for box in (one, other))
        shared = height * width
        return (shared > 0.0) & (shared / (area + other_area - shared) > self.op.nms_iou_threshold)

    def _survivors(self, score_of: Callable[[Index], Value], most: int) -> Iterator[tuple[Value, Value, str]]:
        """Loops over the boxes that overlap no better one, best first: anchor, score and the loop's end."""
        f = self.f
        count, leader = f.variable(0), f.variable(0)

        def keep(anchor: Value, score: Value) -> None:
            place = count.load()
            self.candidates.at(place).store(anchor)
            self.candidate_scores.at(place).store(score)
            leader.store(
                (score > self.candidate_scores.at(leader.load()).load()).choose(place, leader.load())
            )
            count.store(place + 1)

        for anchor in f.each(self.anchors):
            for _ in f.when((score := score_of(anchor)) >= self.op.nms_score_threshold):
                keep(f.alike(anchor)[0], score)
        for end in f.once():
            for _ in f.each(min(most, self.anchors)):
                left, place = count.load(), leader.load()
                f.leave(end, left.equals(0))
                taken = self.candidates.at(place).load()
                yield taken, self.candidate_scores.at(place).load(), end
                count.store(f.constant(0))
                leader.store(f.constant(0))
                for at in f.each(left):
                    other = self.candidates.at(at).load()
                    for _ in f.when(other.differs(taken) & self._clash(taken, other).equals(0)):
                        keep(other, self.candidate_scores.at(at).load())

    def _write(self, row: Value, box: Value, label: Value, score: Value) -> None:
        for output, value in zip(self.outputs, (box, label, score), strict=False):
            output.at((row + self.first_row) * value.lanes).store(value)

    def _read(self, row: Value) -> list[Value]:
        return [
            each.at((row + self.first_row) * n).load(n)
            for each, n in zip(self.outputs, (4, 1, 1), strict=False)
        ]

    def _detect_by_anchor(self) -> None:
        f, op = self.f, self.op
        for anchor, *_ in self._survivors(lambda each: self.best_scores.at(each).load(), op.max_detections):
            last = [f.constant(-1), f.constant(float("inf"), F32)]
            for rank in f.loop(min(op.num_classes, op.max_classes_per_detection), carry=last):
                best = [f.constant(-1), f.constant(0, F32)]
                for label in f.loop(op.num_classes, carry=best):
                    score = self._score(anchor, label)
                    is_left = (score < last[1]) | (score.equals(last[1]) & (last[0] < label))
                    leads = is_left & ((best[0] < 0) | (score > best[1]))
                    best[:] = leads.choose(label, best[0]), leads.choose(score, best[1])
                row = self.found.load() * op.max_classes_per_detection + rank
                self._write(row, self.boxes.at(anchor * 4).load(4), best[0].cast(F32), best[1])
                last[:] = best
            self.found.store(self.found.load() + 1)

    def _detect_by_class(self) -> None:
        """Inserts each class's boxes among the best so far."""
        f, most = self.f, self.op.max_detections
        for label in f.each(self.op.num_classes):
            for anchor, score, end in self._survivors(
                partial(self._score, label=label), self.op.detections_per_class
            ):
                row = f.variable(self.found.load())
                for settled in f.forever():
                    f.leave(settled, row.load().equals(0))
                    above = self._read(row.load() - 1)
                    f.leave(settled, above[2] >= score)
                    for _ in f.when(row.load() < most):
                        self._write(row.load(), *above)
                    row.store(row.load() - 1)
                f.leave(end, row.load().equals(most))
                self._write(row.load(), self.boxes.at(anchor * 4).load(4), f.alike(label)[0].cast(F32), score)
                self.found.store((self.found.load() + 1).minimum(most))
