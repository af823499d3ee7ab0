"""Infers and runs one node by its operator's own rules, and says which node it was if that fails."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from neurun.compiler.graph.blas import numpy_settings
from neurun.errors import LimitError, ModelError, NeurunError, RangeFault, RunError, UnsupportedError
from neurun.ir.graph import Node
from neurun.ir.tensor import ABSENT, NotConstantError
from neurun.limits import check_shape
from neurun.ops.base.operator import OperandError, require


def _problem(node: Node, error: Exception) -> str:
    known = isinstance(error, OperandError)
    cause = str(error) if known else f"{type(error).__name__}: {error}"
    operands = ", ".join(f"{each.dtype}{list(each.shape)}" for each in node.inputs[:8] if each is not ABSENT)
    return f"{node}: {cause}" + (f" (its inputs are {operands})" if operands else "")


def check_operands(node: Node) -> None:
    from neurun.ops.table import check_node  # A cached plan needs only the families that it holds.

    try:
        check_node(node)
    except OperandError as error:
        raise ModelError(_problem(node, error)) from error


def infer_node(node: Node) -> None:
    """Sets the shapes of the node's outputs. Raises `NotConstantError` if they depend on unknown values."""
    try:
        shapes = [tuple(map(int, shape)) for shape in node.op.infer(node)]
        require(len(shapes) == len(node.outputs), f"it gives {len(shapes)} outputs, not {len(node.outputs)}")
        for shape in shapes:
            require(min(shape, default=0) >= 0, f"its output would have shape {list(shape)}")
    except (NotConstantError, MemoryError):
        raise
    except (UnsupportedError, LimitError) as error:
        raise type(error)(f"{node}: {error.message}", error.hint) from error
    except Exception as error:
        raise ModelError(_problem(node, error)) from error
    for tensor, shape in zip(node.outputs, shapes, strict=True):
        tensor.shape = shape
        check_shape(f"the output of {node}", shape, tensor.dtype.itemsize)


def run_node(node: Node, arrays: Sequence[Any]) -> list[np.ndarray]:
    """Runs an inferred node. Call it under `numpy_settings`."""
    given = [None if tensor is ABSENT else array for tensor, array in zip(node.inputs, arrays, strict=True)]
    try:
        found = node.op.reference(node, *given)
        listed = found if isinstance(found, list | tuple) else [found]
        # A result may be a view of a variable, which a later node would change under it.
        copy = any(tensor.variable for tensor in node.inputs) or None
        results = []
        for tensor, each in zip(node.outputs, listed, strict=True):
            result = np.array(each, tensor.dtype, copy=copy, order="C")
            if result.shape != tensor.shape:
                raise OperandError(f"it gave shape {list(result.shape)}, not {list(tensor.shape)}")
            results.append(result)
    except (NeurunError, MemoryError):
        raise
    except RangeFault as error:
        raise RunError(f"{node}: an index or a divisor is out of range") from error
    except Exception as error:
        raise RunError(_problem(node, error)) from error
    return results


def run_eagerly(node: Node, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Infers a node from its inputs' values and runs it. Variables among `arrays` are updated in place."""
    inputs = [
        tensor if tensor is ABSENT else replace(tensor, shape=array.shape, data=array)
        for tensor, array in zip(node.inputs, arrays, strict=True)
    ]
    outputs = [replace(tensor) for tensor in node.outputs]
    known = Node(node.op, inputs, outputs, node.index)
    with numpy_settings():
        infer_node(known)
        return run_node(known, arrays)
