"""Lets primitives that differ only in where their activations lie, as in a recurrent layer, share kernels.

Each would otherwise get a packed copy of the weights.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from neurun.backend.cpu.codegen.kernel import CpuKernel
from neurun.ir.primitives import Primitive
from neurun.ir.signature import signature
from neurun.ir.tensor import Tensor
from neurun.ir.view import POSITIONS, View


def _starts(primitive: Primitive) -> dict[Tensor, int]:
    """Each tensor's first offset, in the order of use."""
    starts: dict[Tensor, int] = {}
    for view in primitive.reads() + primitive.writes():
        starts.setdefault(view.tensor, view.offset)
    return starts


class Repeats:
    def __init__(self, primitives: Iterable[Primitive], make: Callable[[Primitive], list[CpuKernel]]) -> None:
        self._make = make
        uses = Counter(tensor for each in primitives for tensor in _starts(each) if tensor.data is not None)
        self._shared = {tensor for tensor, count in uses.items() if count > 1}
        self._known: dict[Hashable, tuple[Primitive, list[CpuKernel]]] = {}

    def kernels(self, primitive: Primitive) -> list[CpuKernel]:
        starts = _starts(primitive)
        constants = [(tensor, start) for tensor, start in starts.items() if tensor.data is not None]
        if not constants or any(tensor not in self._shared for tensor, _ in constants):
            return self._make(primitive)
        key = (
            signature(primitive, lambda view: starts[view.tensor]),
            *((tensor.data is None) for tensor in starts),
            *constants,
        )
        if key not in self._known:
            self._known[key] = primitive, self._make(primitive)
            return self._known[key][1]
        model, kernels = self._known[key]
        moves = {
            old: (new, start - first)
            for (old, first), (new, start) in zip(_starts(model).items(), starts.items(), strict=True)
        }

        def move(view: View) -> View:
            if view.tensor.data is not None or view.tensor is POSITIONS:
                return view
            tensor, distance = moves.setdefault(view.tensor, (replace(view.tensor), 0))
            return view._replace(tensor=tensor, offset=view.offset + distance)

        return [
            kernel.running(replace(kernel.primitive.with_views(move), operators=primitive.operators))
            for kernel in kernels
        ]
