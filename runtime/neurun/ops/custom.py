"""Operators that a program supplies as NumPy functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from neurun.errors import ConfigError
from neurun.ir.graph import Node
from neurun.ir.tensor import NotConstantError, Shape
from neurun.ops.base.operator import OPERATORS, Operator, require


class Custom(Operator, inputs=(0, None), outputs=(1, None), family="Custom", pure=False, builtin=False):
    function: ClassVar[Callable[..., Any]]
    shape_rule: ClassVar[Callable[..., Any] | None]
    raw_options: bytes = b""  # The reader fills this in.

    @cached_property
    def keywords(self) -> dict[str, Any]:
        """The entries of the options' FlexBuffers map; other contents are passed whole."""
        from flatbuffers import flexbuffers

        if not self.raw_options:
            return {}
        try:
            decoded = flexbuffers.Loads(self.raw_options)
        except Exception:  # The decoder has no error type of its own.
            decoded = None
        return decoded if isinstance(decoded, dict) else {"raw_options": self.raw_options}

    def infer(self, node: Node) -> list[Shape]:
        rule = type(self).shape_rule
        if rule is None:
            return [tensor.shape for tensor in node.outputs]
        shapes = rule(*(tensor.shape for tensor in node.inputs), **self.keywords)
        one_shape = all(isinstance(item, int | np.integer) for item in shapes)
        return [tuple(shapes)] if one_shape else [tuple(shape) for shape in shapes]

    def reference(self, node: Node, *arrays: Any) -> Sequence[np.ndarray]:
        # Other operators read the same arrays, so the function gets views that it cannot write through.
        views = [None if array is None else np.broadcast_to(array, array.shape) for array in arrays]
        results = type(self).function(*views, **self.keywords)
        if len(node.outputs) == 1 and not isinstance(results, list | tuple):
            results = [results]
        require(len(results) == len(node.outputs), f"its function gave {len(results)} outputs")
        return [
            np.asarray(result).astype(tensor.dtype, casting="same_kind")
            for result, tensor in zip(results, node.outputs, strict=True)
        ]


class Missing(Custom):
    """Stands for an operator that is not implemented, in a model that is only to be described."""

    def infer(self, node: Node) -> list[Shape]:
        if any(not tensor.shape or -1 in (tensor.signature or ()) for tensor in node.outputs):
            raise NotConstantError(node.output)  # The stored shapes say too little to go on from.
        return [tensor.shape for tensor in node.outputs]


def register_operator(
    name: str, function: Callable[..., Any], shapes: Callable[..., Any] | None = None
) -> None:
    """Makes a custom operator known to the sessions that are opened afterwards.

    `function(*inputs, **options)` gives an array, or a list of them. `shapes(*input_shapes, **options)`
    gives their shapes in the same way; without it, the shapes stored in the model hold.
    """
    import neurun.ops.table  # noqa: F401  Fills OPERATORS.

    if name in OPERATORS and not issubclass(OPERATORS[name], Custom):
        raise ConfigError(f"{name!r} is a built-in operator", "register yours under another name")
    type(name, (Custom,), {}, name=name, function=function, shape_rule=shapes)
