"""Infers and runs one node by its operator's own rules, and says which node it was if that fails."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from neurun.errors import LimitError, ModelError, NeurunError, RangeFault, RunError, UnsupportedError
from neurun.ir.graph import Node
from neurun.ir.tensor import ABSENT, NotConstantError
from neurun.limits import check_shape
from neurun.ops.base.operator import OperandError, require
from neurun.system import MIB, require_room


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


@cache
def _blas_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    # BLAS takes its buffer at the first call that needs it, and keeps it.
    require_room(36 * MIB)
    np.linalg.inv(np.eye(2))
    return ThreadpoolController().select(user_api="blas").lib_controllers


class _BlasPin:
    """BLAS has one thread count for the process, so the first user sets it and the last restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._counts: list[tuple[Any, int]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._counts = [(each, n) for each in _blas_libraries() if (n := each.get_num_threads()) != 1]
                for library, _ in self._counts:
                    library.set_num_threads(1)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for library, count in self._counts:
                    library.set_num_threads(count)

    def renew_lock(self) -> None:
        self._lock = threading.Lock()


_one_blas_thread = _BlasPin()
os.register_at_fork(after_in_child=_one_blas_thread.renew_lock)


@contextmanager
def numpy_settings() -> Iterator[None]:
    """One BLAS thread, since sums change with their number; and no warnings about NaN or overflow."""
    with _one_blas_thread, np.errstate(all="ignore"):
        yield
