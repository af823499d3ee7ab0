"""Turns a specialised graph into a plan: places its nodes, groups them and has each group compiled."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from neurun.compiler.graph.blas import numpy_settings
from neurun.compiler.graph.linked import Branch, Deferred, Loop, Nesting, all_nodes, written
from neurun.compiler.graph.partition import cut_apart, dependencies, partition
from neurun.compiler.graph.specialize import specialize
from neurun.compiler.primitives.lowering import lower, lowering_once
from neurun.ir.graph import Graph, Node
from neurun.ir.tensor import DynamicTensor, Shape, Tensor
from neurun.limits import check_bytes
from neurun.ops.base.operator import NoLoweringError
from neurun.placement.placer import Placer
from neurun.plan.backend import Progress
from neurun.plan.compiled import HOST, Plan, Step
from neurun.records import Transfer

LIGHT_WORK = 1 << 24  # In arithmetic operations. NumPy does less than this sooner than it is compiled.


def work_of(node: Node) -> int:
    try:
        return sum(primitive.flops for primitive in lower(node))
    except NoLoweringError:
        return 0


def peak_bytes(graph: Graph) -> int:
    """The most memory that a graph's tensors hold at once, before any fusion."""
    uses = Counter(tensor for node in graph.nodes for tensor in node.inputs) + Counter(graph.outputs)
    held = peak = sum(map(_known_bytes, graph.inputs))
    for node in graph.nodes:
        held += sum(map(_known_bytes, node.outputs))
        nested = node.op.graphs if isinstance(node.op, Branch | Loop) else ()
        peak = max(peak, held + sum(map(peak_bytes, nested)))
        uses.subtract(node.inputs)
        held -= sum(_known_bytes(tensor) for tensor in {*node.inputs, *node.outputs} if not uses[tensor])
    return peak


def _known_bytes(tensor: Tensor) -> int:
    return 0 if tensor.data is not None or isinstance(tensor, DynamicTensor) else tensor.nbytes


def _is_static(node: Node) -> bool:
    return not isinstance(node.op, Nesting) and not node.is_dynamic


def _is_light(graph: Graph) -> bool:
    nodes = [node for node in all_nodes(graph) if _is_static(node)]
    elements = sum(tensor.size for node in nodes for tensor in node.inputs + node.outputs)
    return elements**2 < LIGHT_WORK or sum(map(work_of, nodes)) < LIGHT_WORK


class Planner:
    def __init__(self, placer: Placer, overlap: bool = False, progress: Progress | None = None) -> None:
        self.placer = placer
        self._overlap = overlap
        self._progress = progress

    def plan_deferred(self, graph: Graph, shapes: list[Shape | np.ndarray], in_loop: bool) -> Plan:
        """The choice between NumPy and compiling rests on the shapes alone, never on earlier runs."""
        static = specialize(graph, shapes)
        check_bytes("running the model", peak_bytes(static))
        requests = self.placer.requests
        # Sizes that are spelled out change as seldom as the shapes of inputs do.
        is_binding = requests.chosen or len(static.inputs) < len(shapes)
        may_skip = not requests.strict and (in_loop or not is_binding)
        return self.plan(static, in_loop, light=may_skip and _is_light(static))

    @numpy_settings()  # Extreme scales and weights may overflow while they are lowered and packed.
    @lowering_once()
    def plan(self, graph: Graph, in_loop: bool = False, light: bool = False) -> Plan:
        leaves = [node for node in graph.nodes if not isinstance(node.op, Nesting)]
        decisions = self.placer.place(leaves, light)
        places = [decisions[node].backend if _is_static(node) else HOST for node in graph.nodes]
        groups = partition(graph.nodes, places, self._overlap)

        slots = {tensor: slot for slot, tensor in enumerate(graph.inputs)}

        def numbered(tensors: list[Tensor]) -> tuple[int, ...]:
            return tuple(slots.setdefault(tensor, len(slots)) for tensor in tensors)

        cuts = cut_apart([nodes for _, nodes in groups], graph.outputs)
        pieces = [
            Graph(nodes[0].inputs, written(nodes[0]), nodes) if place == HOST else piece
            for (place, nodes), piece in zip(groups, cuts, strict=True)
        ]
        waits = dependencies((piece.inputs, piece.outputs) for piece in pieces)
        steps = []
        for (place, nodes), piece, after in zip(groups, pieces, waits, strict=True):
            kind, work = self._work(place, piece, in_loop, light)
            operators = tuple(dict.fromkeys(node.index for node in nodes if node.index >= 0))
            inputs, outputs = numbered(piece.inputs), numbered(piece.outputs)
            steps.append(Step(kind, work, inputs, outputs, tuple(sorted(after)), place, operators))
        results = numbered(graph.outputs)
        return Plan(
            [tensor.data for tensor in slots],
            results,
            steps,
            _transfers(graph, [place for place, _ in groups], pieces),
            {node.index: decision for node, decision in decisions.items()},
        )

    def _work(self, place: str, piece: Graph, in_loop: bool, light: bool) -> tuple[Any, Any]:
        if place != HOST:
            return "segment", self.placer.backends[place].compile(piece, self._progress)
        (node,) = piece.nodes
        match node.op:
            case Branch(graphs=graphs):
                return "branch", [self.plan(graph, in_loop, light) for graph in graphs]
            case Loop(graphs=graphs):
                return "loop", [self.plan(graphs[0], True, light)]
            case Deferred(graphs=graphs, sizes=sizes):
                return "deferred", (graphs[0], sizes, in_loop)
        return "eager", node


def _transfers(graph: Graph, places: list[str], pieces: list[Graph]) -> list[Transfer]:
    homes: dict[Tensor, str] = {}
    found = []
    for place, piece in [*zip(places, pieces, strict=True), (HOST, Graph(graph.outputs, [], []))]:
        for tensor in dict.fromkeys(piece.inputs):
            source = homes.get(tensor, HOST)
            if source != place and tensor.data is None:
                found.append(Transfer(tensor.name, tensor.nbytes, source, place))
        homes.update(dict.fromkeys(piece.outputs, place))
    return found
