"""Finds the operators that a user names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from neurun.errors import ConfigError
from neurun.ir.graph import Graph, Node


def selected(graphs: Sequence[Graph], entry: int, selectors: Iterable[int | str] | int | str) -> set[Node]:
    """Indices are those of the entry graph. Types and names apply to every graph."""
    nodes, result = [node for graph in graphs for node in graph.nodes], set()
    for selector in map(str, [selectors] if isinstance(selectors, int | str) else selectors):
        is_name = any(each.name == selector for node in nodes for each in node.outputs)
        for part in [selector] if is_name else map(str.strip, selector.split(",")):
            found = _by_index(graphs[entry], part) or _by_text(nodes, part)
            if not found:
                types = ", ".join(sorted({node.op.name for node in nodes}))
                raise ConfigError(
                    f"no operator to keep in float matches {part!r}",
                    f"give an index, a part of an output's name, or one of {types}",
                )
            result.update(found)
    return result


def _by_index(graph: Graph, selector: str) -> list[Node]:
    if not (match := re.fullmatch(r"(-?[0-9]{1,18})(?:-([0-9]{1,18}))?", selector)):
        return []
    first, last, final = int(match[1]), int(match[2] or match[1]), graph.nodes[-1].index if graph.nodes else 0
    if not 0 <= first <= last <= final:
        raise ConfigError(
            f"there is no operator {selector} to keep in float", f"indices run from 0 to {final}"
        )
    return [node for node in graph.nodes if first <= node.index <= last]


def _by_text(nodes: Sequence[Node], selector: str) -> list[Node]:
    """The first of these that matches anything: a type, a whole name, a part of one, a pattern."""
    named = [(node, each.name) for node in nodes for each in node.outputs if selector]
    return (
        [node for node in nodes if node.op.name.upper() == selector.upper()]
        or [node for node, name in named if name == selector]
        or [node for node, name in named if selector in name]
        or [node for node, name in named if fnmatchcase(name, selector)]
    )
