"""Renders each scalar operation on vectors, with the target's own instructions where LLVM would miss them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from neurun.backend.cpu.codegen import armv7, neon
from neurun.backend.cpu.codegen.angles import near_angle
from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.values import Value, joined
from neurun.backend.cpu.operations import CpuOp
from neurun.backend.cpu.target import Target
from neurun.ir.expr import Expr
from neurun.ir.operations import Op, Operation
from neurun.ir.tensor import F16, F32, F64, I16, I32, I64, U8, U64

DIRECT: dict[Operation, Callable[..., Value]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.SHL: operator.lshift,
    Op.SHR: operator.rshift,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: Value.equals,
    Op.MAX: Value.maximum,
    Op.MIN: Value.minimum,
    Op.SELECT: Value.choose,
    CpuOp.ROUNDING_SHIFT_LEFT: neon.rounding_shift_left,
}
_DOWNWARD, _TOWARD_ZERO = 9, 11  # With no exceptions raised.
_ROUNDINGS = {Op.FLOOR: "floor", Op.CEIL: "ceil", Op.ROUND_EVEN: "roundeven"}


def render(target: Target, expr: Expr, *args: Value) -> Value:
    first = args[0]
    f = first.function
    if expr.op in DIRECT:
        return DIRECT[expr.op](*args)
    if expr.op in _ROUNDINGS:
        return (armv7.rounded if target.is_armv7 else f.generic)(_ROUNDINGS[expr.op], first)
    match expr.op:
        case Op.SQRT:
            return f.generic("sqrt", first)
        case Op.CAST:
            return convert(first, expr.dtype)
        case Op.BITCAST:
            return first.bitcast(expr.dtype)
        case CpuOp.FLIP:
            return (first.bitcast(U8) ^ 0x80).bitcast(expr.dtype)
        case CpuOp.SHIFTED:
            return first + expr.value
        case Op.NEG:
            return f.pure(f"fneg {first}", first.dtype, first.lanes) if first.dtype.kind == "f" else 0 - first
        case Op.ABS:
            return (
                f.generic("fabs", first)
                if first.dtype.kind == "f"
                else first.maximum(first if first.dtype.kind == "u" else 0 - first)
            )
        case Op.FMA:
            return _multiply_add(target, *f.alike(*args))
        case CpuOp.FMA_TOWARD_ZERO:
            return _in_zmm("vfmadd", args, f.constant(_TOWARD_ZERO, I32))
        case CpuOp.NEAREST_INTEGER:
            return _nearest_integer(target, first) if target.is_x86 else neon.nearest_integer(first)
        case CpuOp.CHOOSE:
            table, pieces = f.vector(expr.value, F32), first.resized(max(16, first.lanes)).pieces(16)
            chosen = [f.call("llvm.x86.avx512.permvar.sf.512", F32, 16, table, each) for each in pieces]
            return joined(chosen).resized(first.lanes)
        case CpuOp.FRACTION:
            return _in_zmm("mask.reduce", args, f.constant(_DOWNWARD, I32), *_unmasked(f))
        case CpuOp.RECTIFY:
            return f.generic("maximum", first, 0.0)
        case CpuOp.COPYSIGN:
            return f.generic("copysign", *args)
        case Op.DIV:
            return _divide(*args)
        case CpuOp.LDEXP:
            return _ldexp(target, *f.alike(*args))
        case CpuOp.NEAR_ANGLE:
            return near_angle(first)
        case CpuOp.SATURATE:
            if not target.is_x86 and first.lanes > 1:
                return neon.saturate(first, expr.value, expr.dtype)
            return _saturate(target, first, args[1] if args[1:] else f.constant(expr.value, I32), expr.dtype)
        case CpuOp.SHIFT_AND_SATURATE:
            return neon.shift_and_saturate(first, args[1], expr.value, expr.dtype)
        case Op.MULTIPLY_HIGH:
            return _multiply_high(target, expr.value, *args)
        case Op.ROUND_PRODUCT:
            product = first.cast(F64) * args[1]
            if target.is_aarch64:
                return neon.round_half_away(product).maximum(-(2**30)).minimum(2**30)
            product = product.maximum(-(2.0**30)).minimum(2.0**30)
            return (product + f.generic("copysign", float(np.nextafter(0.5, 0)), product)).cast(I32)
    raise NotImplementedError(expr.op)


def _multiply_add(target: Target, left: Value, right: Value, addend: Value) -> Value:
    f = left.function
    if target.reloads_addends and addend.number and addend.lanes > 1:
        addend = f.loaded_constant(addend.number, addend.dtype, addend.lanes)
    return f.generic("fmuladd", left, right, addend)


def _in_zmm(name: str, operands: Sequence[Value], *options: Value) -> Value:
    """An instruction of AVX-512 on float32, for any count of lanes."""
    f = operands[0].function
    pieces = [each.resized(max(16, each.lanes)).pieces(16) for each in f.alike(*operands)]
    parts = [
        f.call(f"llvm.x86.avx512.{name}.ps.512", F32, 16, *part, *options)
        for part in zip(*pieces, strict=True)
    ]
    return joined(parts).resized(max(each.lanes for each in operands))


def _unmasked(f: Function, dtype: np.dtype = F32) -> tuple[Value, ...]:
    """An instruction's last operands: what other lanes would hold, every lane, and the current rounding."""
    return f.constant(0, dtype, 16), f.constant(-1, I16), f.constant(4, I32)


def _nearest_integer(target: Target, value: Value) -> Value:
    f, lanes = value.function, target.lanes
    name = {4: "sse2.cvtps2dq", 8: "avx.cvt.ps2dq.256", 16: "avx512.mask.cvtps2dq.512"}[lanes]
    options = _unmasked(f, I32) if target.has_masks else ()
    pieces = value.resized(max(lanes, value.lanes)).pieces(lanes)
    return joined([f.call(f"llvm.x86.{name}", I32, lanes, each, *options) for each in pieces]).resized(
        value.lanes
    )


def convert(value: Value, dtype: np.dtype) -> Value:
    """A cast by way of the types that convert in one instruction, and never through a library."""
    if F16 in (value.dtype, dtype) and value.dtype != dtype:
        value = value.cast(F32)
    if (value.dtype.kind == "f") != (dtype.kind == "f") and dtype.kind != "b":
        integer = dtype if value.dtype.kind == "f" else value.dtype
        if integer.itemsize == 8 and value.function.is_armv7:
            return (armv7.wide_to_float if dtype.kind == "f" else armv7.float_to_wide)(value, dtype)
        value = value.cast(I32) if integer.itemsize < 4 else value
    return value.cast(dtype)


def has_byte_permute(target: Target) -> bool:
    return "avx512vbmi" in target.features


def has_byte_tables(target: Target) -> bool:
    """Whether a table of 256 bytes can be looked up in registers."""
    return has_byte_permute(target) or target.is_aarch64


def permute_bytes(low: Value, high: Value, indices: Value) -> Value:
    """Picks from two vectors of 64 bytes, by the lower seven bits of each index."""
    return low.function.call("llvm.x86.avx512.vpermi2var.qi.512", low.dtype, 64, low, indices, high)


def _divide(dividend: Value, divisor: Value) -> Value:
    is_wide = dividend.dtype.kind != "f" and dividend.dtype.itemsize == 8
    divide = armv7.divide_wide if is_wide and dividend.function.is_armv7 else operator.truediv
    if dividend.dtype.kind == "f" or divisor.number not in (None, 0, -1):
        return divide(dividend, divisor)
    by_zero = divisor.equals(0)
    if dividend.dtype.itemsize <= 4:  # Exact in float64, which has a vector instruction.
        quotient = convert(dividend, F64) / convert(by_zero.choose(1, divisor), F64)
        wraps = (
            convert(quotient, I64).cast(dividend.dtype)
            if dividend.dtype.itemsize == 4
            else convert(quotient, I32).cast(dividend.dtype)
        )
        return by_zero.choose(0, wraps)
    # The least integer over -1 would trap.
    negates = divisor.equals(-1) if dividend.dtype.kind == "i" else by_zero
    return by_zero.choose(
        0, negates.choose(0 - dividend, divide(dividend, (by_zero | negates).choose(1, divisor)))
    )


def _ldexp(target: Target, value: Value, exponent: Value) -> Value:
    """value * 2 ** exponent, for a whole exponent given as a float; with AVX-512, for the floor of any."""
    f = value.function
    if target.has_masks and value.dtype == F32:
        return _in_zmm("mask.scalef", (value, exponent), *_unmasked(f))
    facts = np.finfo(value.dtype)
    if target.is_aarch64 and value.dtype == F32:
        whole = neon.nearest_integer(exponent)
    else:
        whole = exponent.maximum(-300).equals(exponent).choose(exponent, 0).cast(I32)
    # In two steps, since the power alone may be out of range.
    for part in (whole >> 1, whole - (whole >> 1)):
        bits = (part + (facts.maxexp - 1)).cast(I32 if value.dtype == F32 else I64) << facts.nmant
        value = value * bits.bitcast(value.dtype)
    return value


def _multiply_high(target: Target, bits: int, left: Value, right: Value, addend: Value) -> Value:
    f = left.function
    lanes = max(left.lanes, right.lanes, addend.lanes)
    if not target.is_x86 and bits == 31 and addend.number in (0, 1 << 30):
        return neon.doubling_multiply_high(left, right, rounds=bool(addend.number))
    if lanes < 4 or not target.is_x86:
        return ((left.cast(I64) * right.cast(I64) + addend) >> bits).cast(I32)
    if lanes > target.lanes:  # LLVM finds its widening multiplication only in whole registers.
        parts = zip(*(each.spread(lanes).pieces(target.lanes) for each in (left, right, addend)), strict=True)
        return joined([_multiply_high(target, bits, *part) for part in parts])

    def widened(value: Value, parity: int) -> Value:
        if value.number is not None:
            return f.constant(value.number, I64, lanes // 2)
        low_halves = value.spread(lanes).pick([lane | parity for lane in range(lanes)]).bitcast(I64)
        return low_halves << 32 >> 32

    # Even and odd lanes multiply in place, which is cheaper than widening the vector.
    sums = []
    for parity in (0, 1):
        total = widened(left, parity) * widened(right, parity) + addend.spread(lanes).pick(
            range(parity, lanes, 2)
        )
        sums.append((total.cast(U64) << 32 - bits if bits < 32 else total).bitcast(I32))
    return sums[0].pick([(lane | 1) + lanes * (lane & 1) for lane in range(lanes)], sums[1])


def _saturate(target: Target, value: Value, offset: Value, dtype: np.dtype) -> Value:
    """Adds an offset to int32, and narrows to bytes. Several vectors at once are packed together."""
    limits, f = np.iinfo(dtype), value.function
    if not target.has_masks or value.lanes < 2 * target.lanes:
        return (value + offset).maximum(int(limits.min)).minimum(int(limits.max)).cast(dtype)
    vectors = value.pieces(16)
    words = [
        f.call("llvm.x86.avx512.packssdw.512", I16, 32, *vectors[n : n + 2])
        for n in range(0, len(vectors), 2)
    ]
    words = [each if offset.number == 0 else f.generic("sadd.sat", each, offset.cast(I16)) for each in words]
    name = f"llvm.x86.avx512.pack{'us' if dtype == U8 else 'ss'}wb.512"
    in_order = [4 * (n % 4) + n // 4 for n in range(min(16, value.lanes // 4))]
    packed = [
        f.call(name, dtype, 64, words[n], words[min(n + 1, len(words) - 1)]) for n in range(0, len(words), 2)
    ]
    return joined([each.bitcast(I32).pick(in_order).bitcast(dtype) for each in packed])
