"""SOFTMAX and LOG_SOFTMAX, along the last axis."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from neurun.formulas import tables
from neurun.formulas.fixed_point import Multiplier, clamp_to, rescale, rounding_shift
from neurun.formulas.floating import clamp, portable_log
from neurun.formulas.gemmlowp import exp_of_negative
from neurun.formulas.integer_math import (
    INT32_MAX,
    fixed,
    leading_zeros,
    log_from_one,
    multiply,
    reciprocal,
    scaled,
)
from neurun.ir.evaluate import evaluate
from neurun.ir.expr import Expr, constant, fast_exp, load, log, maximum, minimum, select
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive, Reduction, store
from neurun.ir.tensor import F32, F64, I16, I32, I64, Quantization, Shape, Tensor
from neurun.ops.base.common import (
    REALS,
    Activation,
    is_quantized,
    real,
    require_real,
    scale_of,
    stored,
    zero_of,
)
from neurun.ops.base.formula import Formula, check_operands
from neurun.ops.base.operator import option, require


class Exponential(Formula, types=REALS):
    beta = 1.0

    def infer(self, node: Node) -> list[Shape]:
        (source,) = node.inputs
        require(source.rank, f"{source} must have an axis")
        require_real(source, node.output)
        check_operands([source], node.output)
        require(not is_quantized(source) or 0 <= self.beta < math.inf, f"its beta is {self.beta}")
        return [source.shape]

    def formula(self, gap: Expr) -> Expr:
        """From each logit less the row's greatest."""
        raise NotImplementedError

    def integer_rule(self, source: Tensor, output: Tensor, gap: Expr) -> Expr:
        """From the count of steps by which each input is below the row's greatest."""
        raise NotImplementedError

    def lower(self, node: Node) -> Iterable[Primitive]:
        (source,), output = node.inputs, node.output
        if is_quantized(source):
            value = load(source).cast(I32)
            result = self.integer_rule(source, output, value.reduce("max") - value)
        else:
            value = real(source)
            extreme = value.reduce("max" if self.beta >= 0 else "min")
            result = stored(self.formula((value - extreme) * self.beta), output)
        return [Reduction(source.shape, store(output, result), (source.rank - 1,))]

    def powers(self, source: Tensor, gap: Expr) -> tuple[Expr, Expr]:
        """Each exponential times 2 ** 30, and their sum, which is exact in any order; as floats."""
        gaps = np.arange(1 << (8 * source.dtype.itemsize))
        power = tables.entry(np.rint(2**30 * np.exp(gaps * -scale_of(source) * self.beta)).astype(I32), gap)
        return power.cast(F32), power.cast(I64).reduce("add").cast(F32)


class Softmax(Exponential, name="SOFTMAX", code=25, tag=9, scale_rule="own"):
    beta: float = option(0, "float32", default=0.0)

    def definition(self, node: Node, logits: np.ndarray) -> np.ndarray:
        tempered = self.beta * logits
        tempered -= tempered.max(-1, keepdims=True)  # In place, as attention's scores can be very many.
        powers = np.exp(tempered, out=tempered)
        powers /= powers.sum(-1, keepdims=True)
        return powers

    def formula(self, gap: Expr) -> Expr:
        power = fast_exp(gap)
        return power * (1 / power.reduce("add"))

    def integer_rule(self, source: Tensor, output: Tensor, gap: Expr) -> Expr:
        """LiteRT's kernels have one output range for each type; any other takes the general route."""

        def spans(levels: int, zero_point: int) -> bool:
            return math.isclose(scale_of(output) * levels, 1, rel_tol=1e-3) and zero_of(output) == zero_point

        step = self.beta * scale_of(source)
        if source.dtype == output.dtype == I16 and spans(2**15, 0) and step < 4:
            return _softmax16(gap, step, source.shape[-1])
        whole = spans(1 << (8 * output.dtype.itemsize), np.iinfo(output.dtype).min)
        if source.dtype.itemsize == 1 and whole and step > 2**-26:
            return _softmax8(gap, step, source.shape[-1], output)
        power, total = self.powers(source, gap)
        return stored(power / total, output)


def _sum(terms: Expr, largest: int, count: int) -> Expr:
    """It saturates where LiteRT's would overflow."""
    if largest * count <= INT32_MAX:
        return terms.reduce("add")
    return minimum(terms.cast(I64).reduce("add"), INT32_MAX).cast(I32)


def _logits8(step: float) -> Expr:
    """The Q5 logit of each gap. Where LiteRT cuts them off, one so low that its share is nothing."""
    multiplier = Multiplier.of(min(step * 2**26, INT32_MAX))
    gaps = constant(np.arange(256, dtype=I32))
    widest = math.floor(31 * 2.0 ** (26 - int(multiplier.exponent)))
    return select(gaps <= widest, rescale(-gaps, multiplier), fixed(-31, 5))


def _powers8(gap: Expr, step: float, count: int) -> tuple[Expr, Expr]:
    """Each exponential in Q0, and their sum in Q12."""
    power = tables.entry(exp_of_negative(evaluate(_logits8(step)), 5, 32).astype(I32), gap)
    return power, _sum(((power >> 11) + 1) >> 1, 2**19, count)


def _softmax8(gap: Expr, step: float, count: int, output: Tensor) -> Expr:
    power, total = _powers8(gap, step, count)
    inverse, zeros = reciprocal(total)
    bits = (12 + 31 - 8 * output.dtype.itemsize) - zeros
    share = multiply(power, inverse)
    rounded = ((share >> minimum(bits - 1, 31)) + 1) >> 1
    return clamp_to(rounded + zero_of(output), Activation.NONE.bounds(output), output.dtype)


def _softmax16(gap: Expr, step: float, count: int) -> Expr:
    unit = Quantization.of(2 / 65535)
    exponentials = tables.knots(np.exp, Quantization.of(10 / 65535, 32767), unit, F64)
    reciprocals = tables.knots(lambda x: 1 / (1 + x), Quantization.of(1 / 65535, -32768), unit, F64)
    power = tables.interpolate(exponentials, maximum(scaled(-gap, step / (10 / 65535)) + 32767, -32768))
    total = _sum(power, 2**15, count)
    zeros = leading_zeros(total)
    fraction = (((total << (zeros - 1)) >> 13) + 1) >> 1
    inverse = tables.interpolate(reciprocals, clamp(fraction - 3 * 2**15, -32768, 32767))
    return clamp_to((((power * inverse) >> (30 - zeros)) + 1) >> 1, (0, 32767), I16)


def _log_softmax8(gap: Expr, step: float, count: int, output: Tensor) -> Expr:
    # The output ends above -16, and lower logits could overflow the difference.
    logit = tables.entry(evaluate(maximum(_logits8(step), fixed(-16, 5))), gap)
    _, total = _powers8(gap, step, count)
    sixteenths = rounding_shift(logit - log_from_one(total), 22)
    return clamp_to(sixteenths + zero_of(output), Activation.NONE.bounds(output), output.dtype)


class LogSoftmax(Exponential, name="LOG_SOFTMAX", code=50, tag=36):
    def definition(self, node: Node, logits: np.ndarray) -> np.ndarray:
        gaps = logits - logits.max(-1, keepdims=True)
        return gaps - np.log(np.exp(gaps).sum(-1, keepdims=True))

    def formula(self, gap: Expr) -> Expr:
        return gap - log(fast_exp(gap).reduce("add"))

    def integer_rule(self, source: Tensor, output: Tensor, gap: Expr) -> Expr:
        step, count = scale_of(source), source.shape[-1]
        usual = scale_of(output) == 1 / 16 and zero_of(output) == np.iinfo(output.dtype).max
        if source.dtype.itemsize == output.dtype.itemsize == 1 and usual and step > 2**-26:
            return _log_softmax8(gap, step, count, output)
        _, total = self.powers(source, gap)
        return stored(gap.cast(F32) * -step - portable_log(total * 2.0**-30), output)
