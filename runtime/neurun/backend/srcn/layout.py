"""Moves a segment's images to NCHW, with a Permute wherever one enters or leaves."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from neurun.backend.cpu.primitives import Traits
from neurun.compiler.primitives.copies import move_tensor
from neurun.compiler.primitives.program import Program
from neurun.compiler.primitives.reindex import NotAffineError
from neurun.ir.expr import load
from neurun.ir.graph import Graph
from neurun.ir.primitives import Map, Primitive, Sliding, store
from neurun.ir.view import View

NCHW = [0, 3, 1, 2]


class Permute(Map, Traits):
    label = "Permute"


def to_planar(primitives: list[Primitive], graph: Graph) -> list[Primitive]:
    program = Program(primitives, graph.inputs + graph.outputs)
    filters = {
        view.tensor
        for each in primitives
        if isinstance(each, Sliding)
        for name, view in each.operands.items()
        if name != "source"
    }
    tensors = dict.fromkeys(view.tensor for each in primitives for view in each.reads() + each.writes())
    inputs, outputs = set(graph.inputs), set(graph.outputs)
    entering: list[Primitive] = []
    leaving: list[Primitive] = []
    for tensor in tensors:
        if tensor.rank != 4 or tensor in filters or 1 in (tensor.shape[3], tensor.shape[1] * tensor.shape[2]):
            continue  # The two layouts are the same, or it is no image.
        plain, planar = View.of(tensor), View.laid_out(tensor.shape, tensor.dtype, NCHW, tensor.name)
        if tensor.data is not None:
            planar.tensor.data = np.ascontiguousarray(tensor.data.transpose(NCHW))
        with suppress(NotAffineError):
            move_tensor(program, plain, planar, keep_channels=False)
            if tensor in inputs:
                entering.append(Permute(tensor.shape, store(planar, load(plain))))
            if tensor in outputs:
                leaving.append(Permute(tensor.shape, store(plain, load(planar))))
    return [*entering, *program.primitives(), *leaving]
