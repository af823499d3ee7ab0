"""Whatever passes `infer` must run: random models with one operand or option changed."""

import copy
import os
from dataclasses import replace
from enum import IntEnum

import numpy as np
import pytest

from neurun.ir.graph import Graph, Model, Node
from neurun.ir.tensor import ABSENT, BOOL, C64, Quantization
from neurun.ops.base.common import NUMBERS
from neurun.ops.base.operator import NoLoweringError, OperandError
from neurun.ops.table import check_node
from tests.support.draw import Draw
from tests.support.models import assert_same, random_array, run_lowered, run_reference
from tests.support.random_models import RECIPES, cases

COUNT = int(os.environ.get("RANDOM_MODELS", 3))


def changed_tensor(draw, tensor):
    shape, dtype, quantization = list(tensor.shape), tensor.dtype, tensor.quantization
    match draw.pick("extent", "rank", "type", "scale", "channels", "values"):
        case "extent" if shape:
            shape[draw.between(0, len(shape) - 1)] = draw.pick(0, 0, 1, 2, 5)
        case "rank":
            shape = draw.pick([], shape[1:], [1, *shape], [*shape, 1])
        case "type":
            dtype = draw.pick(*NUMBERS, BOOL, C64)
        case "scale":
            quantization = draw.pick(
                None, Quantization.of(draw.pick(1e-30, 1e-9, 3e4, 1e30), draw.pick(0, 100))
            )
        case "channels":
            axis = draw.between(0, len(shape))
            quantization = Quantization.of(draw.rng.uniform(0.01, 0.1, (*shape, 2)[axis] or 1), 1, axis)
    quantization = quantization if dtype.kind in "iu" else None
    data = None if tensor.data is None else random_array(draw.rng, shape, dtype)
    return replace(tensor, shape=tuple(shape), dtype=dtype, quantization=quantization, data=data)


def changed_operator(draw, op):
    op, name = copy.copy(op), draw.pick(*op.options)
    value = getattr(op, name)
    if isinstance(value, IntEnum | bool):
        setattr(op, name, draw.pick(*type(value)) if isinstance(value, IntEnum) else not value)
    else:
        setattr(op, name, type(value)(draw.pick(-1, 0, 2**31 - 1)))
    return op


def changed_model(draw, node):
    op, tensors = node.op, [each if each is ABSENT else replace(each) for each in node.inputs + node.outputs]
    if op.options and draw.flag() and draw.flag():
        op = changed_operator(draw, op)
    else:
        position = draw.between(0, len(tensors) - 1)
        tensors[position] = changed_tensor(draw, tensors[position])
    *operands, output = tensors
    inputs = [each for each in operands if each.data is None]
    return Model([Graph(inputs, [output], [Node(op, operands, [output])])])


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "chain"])
def test_an_operator_refuses_or_runs(name):
    draw, ran = Draw(np.random.default_rng(0), "f32"), 0
    originals = [case.model for kind in RECIPES[name][1] for case in cases(name, kind, COUNT)]
    for original in originals * 6:
        model = changed_model(draw, original.graphs[0].nodes[0])
        (node,) = model.graphs[0].nodes
        inputs = [random_array(draw.rng, each.shape, each.dtype) for each in model.graphs[0].inputs]
        try:
            check_node(node)
            if np.prod(node.op.infer(node)[0], dtype=float) > 1e5:
                continue
            expected = run_reference(model, inputs)
            ran += 1
            outputs = run_lowered(model, inputs)
        except (OperandError, NoLoweringError):
            continue
        assert_same(outputs, expected, 0.01, steps=node.inputs[0].dtype.kind == "f")
    assert ran
