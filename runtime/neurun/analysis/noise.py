"""Runs operators with a random error in each float operation, as large as rounding could make it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from neurun.analysis.trace import Arrays
from neurun.compiler.graph.folding import run_node
from neurun.errors import RangeFault, RunError
from neurun.ir.expr import Expr
from neurun.ir.graph import Node
from neurun.ir.interpreter import SLAB_ELEMENTS, Values, accumulate, perform, terms_of
from neurun.ir.operations import Op, Operation
from neurun.ir.primitives import Contraction, Primitive, Scatter, Sliding
from neurun.ir.tensor import F32, U32, NotConstantError
from neurun.ops.base.common import is_quantized
from neurun.ops.base.operator import NoLoweringError

_LARGEST_WHOLE = 2**24
_SIGN_AND_FRACTION, _HALF = 0x807F_FFFF, 0x3F00_0000  # Of a float32.
# One flipped step sets off others in later layers. Trials must flip enough of them to show how far that goes.
_HYBRID_SHARE = 1e-5


class Noise(NamedTuple):
    """The greatest error of each kind. Each is drawn between half of this and all of it, with either sign."""

    sums: float  # As a share of the sum of the terms' magnitudes.
    operations: float  # As a share of the result.
    products: float = 0.0  # As a share of the largest sum: reduced precision scales whole rows and tiles.


def rounding_primitives(node: Node) -> list[Primitive]:
    """The node's primitives if they round floats; none if all backends must give the same bits."""
    if not all(
        any(each.dtype.kind == "f" and each.size for each in side) for side in (node.inputs, node.outputs)
    ):
        return []
    try:
        primitives = list(node.op.lower(node))
    except (NoLoweringError, NotConstantError):
        return []
    # A scatter combines its terms in one order on every backend.
    expressions = (
        expr for each in primitives if not isinstance(each, Scatter) for expr in each.expressions()
    )
    return primitives if any(_rounds(expr) for expr in expressions) else []


class NoisyRun:
    """One pass through a graph. With one seed, opposite signs make opposite errors; sign 0 makes none."""

    def __init__(self, noise: Noise, seed: int, sign: int) -> None:
        self._noise = noise
        self._random_bits = np.random.SFC64(seed)
        self._sign = sign

    def run(self, node: Node, primitives: list[Primitive], arrays: Arrays) -> Arrays:
        if not primitives:
            return run_node(node, arrays)
        values = dict(zip(node.inputs, arrays, strict=True))
        values |= {each: np.zeros(each.shape, each.dtype) for each in node.outputs}
        whole = bool(self._sign) and all(map(_is_whole, arrays)) and not any(map(is_quantized, node.inputs))
        hybrid = any(isinstance(each, Contraction) and each.source.dtype.kind == "i" for each in primitives)
        operations = _HYBRID_SHARE if hybrid else self._noise.operations
        try:
            for primitive in primitives:
                self._perform(primitive, values, whole, operations)
        except RangeFault as error:
            raise RunError(f"{node}: an index or a divisor is out of range") from error
        return [values[each] for each in node.outputs]

    def _perform(self, primitive: Primitive, values: Values, whole: bool, operations: float) -> None:
        from_data: set[Expr] = set()  # The rest, such as a resize's coordinates, is the same everywhere.

        def disturb(expr: Expr, args: Arrays, result: np.ndarray) -> np.ndarray:
            if not _reads_data(expr) and from_data.isdisjoint(expr.args):
                return result
            from_data.add(expr)
            if not args or not _rounds(expr):
                return result
            exact = whole and expr.op.exact_on_whole
            if expr.op is Op.REDUCE and expr.value == "add":
                terms = np.abs(args[0]).sum(getattr(primitive, "axes", ()), keepdims=True)
                return self._moved(result, terms, self._noise.sums, exact)
            share = self._noise.sums if expr.op is Op.REDUCE else operations
            return self._moved(result, _magnitude(expr.op, args, result), share, exact)

        sums = self._sums(primitive, values, whole) if isinstance(primitive, Sliding) else None
        perform(primitive, values, sums, disturb if self._sign else None)

    def _sums(self, primitive: Sliding, values: Values, whole: bool) -> np.ndarray:
        source, weights = terms_of(primitive, values, F32)
        sums = accumulate(primitive, source, weights)
        if not self._sign or sums.dtype.kind != "f" or getattr(primitive, "combine", "add") != "add":
            return sums
        if self._noise.products and isinstance(primitive, Contraction):
            largest = np.abs(sums[np.isfinite(sums)]).max(initial=0)
            sums, whole = self._moved(sums, largest, self._noise.products, exact=False), False
        terms = accumulate(primitive, np.abs(source), None if weights is None else np.abs(weights))
        flat, terms = sums.reshape(-1), terms.reshape(-1)
        for slab in (slice(start, start + SLAB_ELEMENTS) for start in range(0, flat.size, SLAB_ELEMENTS)):
            flat[slab] = self._moved(flat[slab], terms[slab], self._noise.sums, whole)
        return flat.reshape(sums.shape)

    def _moved(self, result: np.ndarray, magnitude: np.ndarray, share: float, exact: bool) -> np.ndarray:
        bits = self._random_bits.random_raw((result.size + 1) // 2).view(U32)[: result.size]
        bits &= _SIGN_AND_FRACTION
        bits |= _HALF
        errors = bits.view(F32).reshape(result.shape)
        errors *= self._sign * share
        # An infinite error would turn an infinite result into NaN.
        errors = errors * np.minimum(magnitude, np.finfo(result.dtype).max)
        if exact:
            errors = np.where((magnitude < _LARGEST_WHOLE) & (result == np.rint(result)), 0, errors)
        return np.asarray(result + errors, result.dtype)


def _rounds(expr: Expr) -> bool:
    selects = expr.op is Op.REDUCE and expr.value in ("max", "min")
    return expr.dtype.kind == "f" and expr.op.rounds and not selects


def _reads_data(expr: Expr) -> bool:
    if expr.op is Op.LOAD:
        return expr.dtype.kind == "f" and expr.value.tensor.data is None
    return expr.op in (Op.LOOKUP, Op.ACCUMULATOR)


def _magnitude(op: Operation, args: Arrays, result: np.ndarray) -> np.ndarray:
    """What an operation's error is a share of."""
    size = np.abs(result)
    match op:
        case Op.FMA:
            return size + np.abs(args[0] * args[1])
        case Op.EXP | Op.FAST_EXP | Op.POW:  # An error in the exponent grows with it.
            return size * (1 + np.abs(np.log(size + np.finfo(size.dtype).tiny)))
        case Op.SIN | Op.COS:
            return size + np.minimum(np.abs(args[0]), 1)
    return size


def _is_whole(array: np.ndarray) -> bool:
    parts = (array.flat[:64], array)  # The first few nearly always decide.
    return array.dtype.kind != "f" or not any((np.abs(part - np.rint(part)) > 0).any() for part in parts)
