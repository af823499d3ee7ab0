"""The cpu backend's generator on channel-planar (NCHW) images, so that vectors run along the width."""

from __future__ import annotations

from typing import TYPE_CHECKING

from neurun.backend.cpu import CpuBackend
from neurun.ir.tensor import F32

if TYPE_CHECKING:
    from neurun.ir.graph import Graph, Node
    from neurun.ir.primitives import Primitive


class SrcnBackend(CpuBackend):
    name = "srcn"

    def refusal(self, node: Node) -> str | None:
        if not node.op.planar:
            return "it runs only image and elementwise operators"
        if any(tensor.dtype != F32 for tensor in node.inputs + node.outputs if tensor.data is None):
            return "it runs only float32"
        return super().refusal(node)

    def primitives(self, graph: Graph) -> list[Primitive]:
        from neurun.backend.srcn.layout import to_planar

        primitives = super().primitives(graph)
        return to_planar(primitives, graph) if self.tuning.planar else primitives
