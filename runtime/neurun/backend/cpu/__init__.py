"""Machine code, generated through LLVM for a target's vector instructions."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from neurun import system
from neurun.backend.cpu.host import host_target
from neurun.backend.cpu.runtime.records import MAX_THREADS
from neurun.config import Tuning
from neurun.errors import ConfigError
from neurun.plan.backend import Backend, Progress, Segment
from neurun.plan.weights import serves_any_shape

if TYPE_CHECKING:
    from neurun.backend.cpu.target import Target
    from neurun.ir.graph import Graph, Node
    from neurun.ir.primitives import Primitive


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, tuning: Tuning, target: Target | None = None) -> None:
        """Any target compiles, but only one of the host's can run."""
        super().__init__(tuning._replace(threads=min(tuning.threads, MAX_THREADS)))
        if find_spec("llvmlite") is None:
            if platform := system.platform_without_llvmlite():
                raise ConfigError(
                    f"backend {self.name} needs llvmlite, which has no wheel for {platform}",
                    "opencl and reference work here",
                )
            raise ConfigError(f"backend {self.name} needs llvmlite", "install it, or use opencl or reference")
        target = target or host_target(tuning.isa)
        has_16_bit_products = target.is_x86 or "fullfp16" in target.features
        self.target = target._replace(reduced=tuning.reduced_precision and has_16_bit_products)

    @property
    def device(self) -> str:
        features = [self.target.isa, *sorted(self.target.features)]
        if self.target.core.spare_adders:
            features.append("spare adders")
        if self.target.schedule != "generic":
            features.append(f"scheduled for {self.target.schedule}")
        return f"{system.processor().name} ({', '.join(features)})"

    @property
    def identity(self) -> object:
        return tuple(self.target._replace(features=frozenset())), sorted(self.target.features)

    def import_compiler(self) -> None:
        import_module("neurun.backend.cpu.compiler")

    def refusal(self, node: Node) -> str | None:
        from neurun.backend.cpu.compiler import refusal

        return refusal(node, self.target)

    def primitives(self, graph: Graph) -> list[Primitive]:
        from neurun.compiler.primitives.pipeline import primitives_of

        return primitives_of(graph)

    def compile(self, graph: Graph, progress: Progress | None = None) -> Segment:
        from neurun.backend.cpu.compiler import compile_primitives

        target = self.target._replace(any_shape=serves_any_shape())
        return compile_primitives(self.primitives(graph), graph, target, self.tuning, progress)
