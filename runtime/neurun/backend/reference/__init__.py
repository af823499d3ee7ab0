"""Runs each operator's NumPy meaning: the oracle for the other backends, and the last resort."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from neurun.plan.backend import Backend, Progress, Segment

if TYPE_CHECKING:
    from neurun.ir.graph import Graph, Node


class ReferenceBackend(Backend):
    name = "reference"

    @property
    def device(self) -> str:
        return f"NumPy {np.__version__}"

    def refusal(self, node: Node) -> str | None:
        return None

    def compile(self, graph: Graph, progress: Progress | None = None) -> Segment:
        from neurun.backend.reference.segment import ReferenceSegment

        return ReferenceSegment(graph)
