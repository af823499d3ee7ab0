"""Builds small models in code, and runs them without a session.

model = single_op_model(Gather(axis=1), tensor((2, 5)), np.int32([4, 0]))

b = Builder()
x = b.input((1, 8), I8, scale=0.5, zero_point=3)
model = b.model(b.add(Add(), x, x, output=tensor((), I8, scale=1.0)))
"""

from dataclasses import replace

import numpy as np

from neurun.compiler.primitives.lowering import lower
from neurun.ir.graph import Graph, Model, Node
from neurun.ir.tensor import ABSENT, F32, STRING, NotConstantError, Quantization, Tensor
from neurun.ops.table import check_node
from tests.support.interpreter import interpret


def _quantization(scale, zero_point, axis):
    return None if scale is None else Quantization.of(scale, zero_point, axis)


def tensor(shape=(), dtype=F32, scale=None, zero_point=0, axis=0, **fields):
    """A tensor with no value. `fields` are those of `Tensor`: name, variable, signature, storage."""
    return Tensor(
        tuple(shape), np.dtype(dtype), quantization=_quantization(scale, zero_point, axis), **fields
    )


def constant(values, dtype=None, scale=None, zero_point=0, axis=0, name=""):
    """Python integers become int32, and Python floats float32."""
    array = np.asarray(values, dtype)
    if dtype is None and not isinstance(values, np.ndarray | np.generic):
        array = array.astype({"i": np.int32, "f": F32, "S": STRING}.get(array.dtype.kind, array.dtype))
    return Tensor.constant(array, name, _quantization(scale, zero_point, axis))


def _operand(value):
    return ABSENT if value is None else value if isinstance(value, Tensor) else constant(value)


class Builder:
    """Makes one graph. An operand is a tensor, None for an absent one, or the values of a constant."""

    def __init__(self):
        self.inputs = []
        self.nodes = []

    def input(self, *args, **kwargs):
        """Takes the arguments of `tensor`."""
        self.inputs.append(tensor(*args, **{"name": f"input{len(self.inputs)}"} | kwargs))
        return self.inputs[-1]

    def add(self, op, *operands, output=None, outputs=None, infer=True):
        """Adds a node, and gives its output, or a list if `outputs` was given.

        `output` is a tensor or a type; by default it has the main operand's type and quantisation.
        `outputs` is a list of those, or a count. Shapes are inferred unless they depend on data.
        """
        inputs = [_operand(each) for each in operands]
        wanted = [output] if outputs is None else [None] * outputs if isinstance(outputs, int) else outputs
        results = []
        for position, each in enumerate(wanted):
            if each is None:
                each = Tensor((), inputs[op.main].dtype, quantization=inputs[op.main].quantization)
            result = each if isinstance(each, Tensor) else tensor((), each)
            result.name = result.name or f"{op.name.lower()}{len(self.nodes)}_{position}"
            results.append(result)
        node = Node(op, inputs, results, len(self.nodes))
        self.nodes.append(node)
        if infer:
            check_node(node)
            try:
                for result, shape in zip(results, op.infer(node), strict=True):
                    result.shape = tuple(shape)
            except NotConstantError:
                pass
        return results[0] if outputs is None else results

    def graph(self, *outputs, name=""):
        return Graph(self.inputs, list(outputs), self.nodes, name)

    def model(self, *outputs):
        return Model([self.graph(*outputs)])


def single_op_model(op, *operands, **keywords):
    """Operands that are tensors with no value become the inputs. Keywords are those of `Builder.add`."""
    builder = Builder()
    for each in operands:
        if (
            isinstance(each, Tensor)
            and each.data is None
            and not each.variable
            and each not in builder.inputs
        ):
            each.name = each.name or f"input{len(builder.inputs)}"
            builder.inputs.append(each)
    builder.add(op, *operands, **keywords)
    return builder.model(*builder.nodes[0].outputs)


def random_array(rng, shape, dtype=F32):
    """Normal floats; 8- and 16-bit integers over their whole range, and wider ones up to 100."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        low, high = (info.min, info.max) if dtype.itemsize <= 2 else (max(info.min, -100), 100)
        return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))
    if dtype == STRING:
        return np.array([b"word%d" % n for n in rng.integers(0, 200, shape).flat], STRING).reshape(shape)
    values = np.asarray(rng.standard_normal(shape))
    if dtype.kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values > 0 if dtype.kind == "b" else values, dtype)


def random_inputs(model, rng):
    """An array for each input, inside the `input_range` of each operator that reads it directly."""
    graph = model.graphs[0]
    arrays = {each: random_array(rng, each.shape, each.dtype) for each in graph.inputs}
    for node in graph.nodes:
        for position, each in enumerate(node.inputs):
            if each in arrays and each.dtype.kind in "iu" and (bounds := node.op.input_range(node, position)):
                arrays[each] = np.asarray(rng.integers(*bounds, each.shape, each.dtype, endpoint=True))
    return list(arrays.values())


def _starting_values(graph, inputs):
    values = {each: np.array(array) for each, array in zip(graph.inputs, inputs, strict=True)}
    for each in (each for node in graph.nodes for each in node.inputs if each.variable):
        zero = each.quantization.zero_point if each.quantization else 0
        values.setdefault(each, np.full(each.shape, zero, each.dtype))
    return values


def _inferred(node, values):
    """The node with its shapes set. As in a session, it sees its inputs' values only if it asks for them."""
    for each in node.inputs:
        each.shape = values[each].shape if each in values else each.shape
    try:
        shapes = node.op.infer(node)
    except NotConstantError:
        node = replace(
            node,
            inputs=[replace(each, data=values[each]) if each in values else each for each in node.inputs],
        )
        shapes = node.op.infer(node)
    for each, shape in zip(node.outputs, shapes, strict=True):
        each.shape = tuple(shape)
    return node


def run_reference(model, inputs):
    """Each operator's `reference`, checked against its `infer`. There is no control flow."""
    graph = model.graphs[0]
    values = _starting_values(graph, inputs)
    for node in graph.nodes:
        arrays = [None if each is ABSENT else values.get(each, each.data) for each in node.inputs]
        with np.errstate(all="ignore"):
            results = node.op.reference(_inferred(node, values), *arrays)
        results = results if isinstance(results, list | tuple) else [results]
        for each, result in zip(node.outputs, results, strict=True):
            values[each] = np.asarray(result)
            assert (values[each].shape, values[each].dtype) == (each.shape, each.dtype), f"{node}: {each}"
    return [values.get(each, each.data) for each in graph.outputs]


def run_lowered(model, inputs):
    """Each operator's `lower`, on the NumPy interpreter of primitives."""
    graph = model.graphs[0]
    values = interpret(
        [each for node in graph.nodes for each in lower(node)], _starting_values(graph, inputs)
    )
    return [
        values.get(each, each.data) if each.size else np.empty(each.shape, each.dtype)
        for each in graph.outputs
    ]


def assert_same(actual, expected, tolerance=0.0, steps=0):
    """Lists of arrays: floats within `tolerance` of the largest magnitude, integers within `steps`."""
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "fc":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * float(largest))
        elif steps and wanted.dtype.kind in "iu":
            np.testing.assert_allclose(got.astype(np.int64), wanted.astype(np.int64), rtol=0, atol=steps)
        else:
            np.testing.assert_array_equal(got, wanted)
