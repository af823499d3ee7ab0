"""Chooses how a graph runs at the sizes of a capacity, by what the padding or a loop would waste."""

from __future__ import annotations

from neurun.compiler.lengths.padding import PaddedGraph, pad_graph
from neurun.compiler.planner import Planner, peak_bytes
from neurun.ir.graph import Graph
from neurun.ops.linear.base import Linear
from neurun.ops.linear.convolution import Convolution
from neurun.plan.capacity import Capacity, Fit
from neurun.plan.compiled import Plan

ITEM_WORK = 1 << 21  # In multiply-adds. Beside this, a round of a loop in Python costs little.
# An item hides the time to read the weights if it uses each so often. Convolutions cannot skip padding, so
# a loop pays sooner.
PRODUCT_REUSE, CONVOLUTION_REUSE = 128, 16
PADDED_CONVOLUTIONS = 1 << 28  # In multiply-adds: about a millisecond.
COARSE_BYTES = 4 << 20  # For each item of a batch.
PADDED_BYTES = 256 << 20  # Past this, a plan for the exact size soon pays for itself.


def fit_of(padded: PaddedGraph | None, may_loop: bool) -> Fit:
    if padded is None:
        return Fit.EXACT
    graph, capacity = padded.graph, padded.framing.capacity
    items = capacity.batch.capacity if capacity.batch else 1
    layers = [node for node in graph.nodes if isinstance(node.op, Linear) and node.inputs[1].data is not None]
    work = {node: node.inputs[1].size * node.output.size // max(1, node.output.shape[-1]) for node in layers}
    convolved = sum(work[node] for node in layers if isinstance(node.op, Convolution))
    total, weights = sum(work.values()), sum(node.inputs[1].size for node in layers)
    reuse = CONVOLUTION_REUSE if 2 * convolved > total else PRODUCT_REUSE
    peak = peak_bytes(graph)
    if capacity.coarse and peak > COARSE_BYTES * items:
        return Fit.EXACT
    if may_loop and padded.has_separate_items and total >= items * max(ITEM_WORK, reuse * weights):
        return Fit.ITEMWISE
    return Fit.PADDED if convolved <= PADDED_CONVOLUTIONS and peak <= PADDED_BYTES else Fit.EXACT


def padded_plan(graph: Graph, capacity: Capacity, planner: Planner) -> Plan | None:
    """For a part of a model whose shapes depend on data."""
    padded = pad_graph(graph, capacity)
    if padded is None or fit_of(padded, may_loop=False) is not Fit.PADDED:
        return None
    return planner.plan(padded.graph).inside("padded", padded.framing, len(capacity.inputs))
