"""Groups placed nodes into as few segments as their dependencies allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from heapq import heappop, heappush

from neurun.compiler.graph.linked import written
from neurun.ir.graph import Graph, Node
from neurun.ir.tensor import Tensor
from neurun.plan.compiled import HOST


def dependencies(accesses: Iterable[tuple[Iterable[Hashable], Iterable[Hashable]]]) -> list[set[int]]:
    """For each item, given what it reads and writes, the earlier items that must come before it."""
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = defaultdict(list)
    found = []
    for position, (reads, writes) in enumerate(accesses):
        before = set()
        for each in reads:
            before.add(writer.get(each, position))
            readers[each].append(position)
        for each in writes:
            before.update(readers.pop(each, ()))
            writer[each] = position
        found.append(before - {position})
    return found


def partition(nodes: Sequence[Node], places: Sequence[str], overlap: bool) -> list[tuple[str, list[Node]]]:
    """Groups in an order in which they can run. Each node on `HOST` is a group of its own.

    With `overlap`, a group also ends wherever it meets another backend, so that no branch waits for more
    than it needs.
    """
    before = dependencies((node.inputs, written(node)) for node in nodes)
    after: list[list[int]] = [[] for _ in nodes]
    ready: dict[str, list[int]] = defaultdict(list)
    for position, earlier in enumerate(before):
        for each in earlier:
            after[each].append(position)
        if not earlier:
            ready[places[position]].append(position)
    waiting = [len(earlier) for earlier in before]

    def meets_another(position: int, neighbours: Iterable[int]) -> bool:
        return overlap and any(places[each] != places[position] for each in neighbours)

    groups = []
    while any(ready.values()):
        _, place = min((queue[0], place) for place, queue in ready.items() if queue)
        queue = ready[place]
        group: list[Node] = []
        while queue and not (group and meets_another(queue[0], before[queue[0]])):
            position = heappop(queue)
            group.append(nodes[position])
            for each in after[position]:
                waiting[each] -= 1
                if not waiting[each]:
                    heappush(ready[places[each]], each)
            if place == HOST or meets_another(position, after[position]):
                break
        groups.append((place, group))
    return groups


def cut_apart(groups: Sequence[Sequence[Node]], outputs: Iterable[Tensor]) -> list[Graph]:
    """Each group as a graph that gives what the other groups read, and its share of `outputs`."""
    needed = {*outputs, *(tensor for nodes in groups for tensor in cut(nodes, ()).inputs)}
    return [cut(nodes, needed) for nodes in groups]


def cut(nodes: Sequence[Node], needed: Container[Tensor]) -> Graph:
    """The nodes as a graph whose outputs are the `needed` tensors, and the variables, that they write."""
    inputs: dict[Tensor, None] = {}
    made: dict[Tensor, None] = {}
    for node in nodes:
        inputs.update((each, None) for each in node.inputs if each.data is None and each not in made)
        made.update(dict.fromkeys(written(node)))
    return Graph(list(inputs), [each for each in made if each in needed or each in inputs], list(nodes))
