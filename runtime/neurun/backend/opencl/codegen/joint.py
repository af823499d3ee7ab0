"""Joins the tasks of one slice into a task whose every tile takes a slice through them all."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from neurun.backend.opencl.codegen.code import CodeBuilder
from neurun.backend.opencl.codegen.kernel import Argument, LocalTensor, Steps, TileTask
from neurun.backend.opencl.target import LINE_BYTES, OpenclTarget
from neurun.ir.tensor import Shape, Tensor
from neurun.ir.view import View, ceil_div
from neurun.records import KernelInfo

_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"


def _padded(nbytes: int) -> int:
    return ceil_div(nbytes, LINE_BYTES) * LINE_BYTES


def joint_task(
    members: Sequence[tuple[TileTask, Steps]],
    counts: Shape,
    writes: list[View],
    target: OpenclTarget,
    time: float,
) -> TileTask:
    """Each member stands where the next waits for its inputs, so all load their constants at the start."""
    tasks, tiles = [task for task, _ in members], math.prod(counts)
    code = CodeBuilder(target.group, tiles)
    position = code.tile.digits(counts)
    end = _padded(max(task.scratch_bytes for task in tasks))
    places: dict[Tensor, int] = {}
    arguments: dict[Argument, int] = {}
    source = "AWAIT;"
    for number, (task, steps) in enumerate(members):
        for slot, argument in enumerate(task.arguments):
            if isinstance(argument, tuple) and isinstance(tensor := argument[0], LocalTensor):
                if tensor not in places:
                    places[tensor], end = end, end + _padded(tensor.nbytes)
                value = str(places[tensor] + argument[1])
            else:
                move = code.dot(position, steps[argument]) if argument in steps else 0
                value = f"p{arguments.setdefault(argument, len(arguments))} + {move}"
            code.emit(f"const uint m{number}p{slot} = {value};")
        turn = f"m{number}tile"
        own = re.sub(r"\b(p\d+|tile)\b", rf"m{number}\1", task.source)
        wait = f"if ({turn} == 0) {{\n{source}\n}}\n{_BARRIER if number or task.tiles > 1 else ''}"
        loop = f"#pragma unroll 1\nfor (int {turn} = 0; {turn} < {task.tiles}; ++{turn})"
        source = f"{loop} {{\n{own.replace('AWAIT;', wait)}\n}}"
    info = KernelInfo(
        " + ".join(task.info.name for task in tasks),
        tuple(sorted({operator for task in tasks for operator in task.info.operators})),
        sum(task.info.flops for task in tasks) * tiles,
    )
    source = "\n".join([*code.lines, source])
    return TileTask(info, source, list(arguments), tiles, target.slots, end, time, tuple(writes))
