"""Instructions of Arm that LLVM does not find by itself, for any count of lanes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from neurun.backend.cpu.llvm.values import Pointer, Value, joined, mangled
from neurun.ir.tensor import I16, I32, I64, U8

_REGISTER_BYTES = 16
_ON_ARMV7 = {
    "sqrdmulh": "vqrdmulh",
    "sqdmulh": "vqdmulh",
    "srshl": "vrshifts",
    "sqxtn": "vqmovns",
    "sqxtun": "vqmovnsu",
}


def _by_register(name: str, dtype: np.dtype, *operands: Value) -> Value:
    """An instruction that works lane by lane, and gives this type."""
    f = operands[0].function
    alike = f.alike(*operands)
    lanes, whole = alike[0].lanes, _REGISTER_BYTES // alike[0].dtype.itemsize
    name = f"llvm.arm.neon.{_ON_ARMV7[name]}" if f.is_armv7 else f"llvm.aarch64.neon.{name}"
    name += f".{mangled(f.constant(0, dtype, whole))}"
    registers = [each.resized(max(whole, lanes)).pieces(whole) for each in alike]
    return joined([f.call(name, dtype, whole, *each) for each in zip(*registers, strict=True)]).resized(lanes)


def doubling_multiply_high(left: Value, right: Value, rounds: bool) -> Value:
    return _by_register("sqrdmulh" if rounds else "sqdmulh", I32, left, right)


def rounding_shift_left(value: Value, count: Value) -> Value:
    """A negative count shifts right, halves upward."""
    return _by_register("srshl", I32, value, count)


def nearest_integer(value: Value) -> Value:
    """Halves go to even, and NaN to 0."""
    return _by_register("fcvtns", I32, value)


def round_half_away(value: Value) -> Value:
    """From float64 to int32, saturating."""
    return _by_register("sqxtn", I32, _by_register("fcvtas", I64, value))


def saturate(value: Value, offset: int, dtype: np.dtype) -> Value:
    words = _by_register("sqxtn", I16, value)
    words = value.function.generic("sadd.sat", words, offset) if offset else words
    return _by_register("sqxtun" if dtype == U8 else "sqxtn", dtype, words)


def shift_and_saturate(value: Value, count: Value, offset: int, dtype: np.dtype) -> Value:
    """`saturate` after a `rounding_shift_left` by 17 less. It spares the one pipe that shifts and narrows.

    The upper halves of the shifted lanes hold the result and one bit more, which the last narrowing rounds.
    """
    f, moved = value.function, _by_register("sqshl", I32, value, count)
    words = moved.bitcast(I16).pick(range(1, 2 * moved.lanes, 2))
    words = f.generic("sadd.sat", words, 2 * offset) if offset else words
    name = f"llvm.aarch64.neon.{'sqrshrun' if dtype == U8 else 'sqrshrn'}.v8i8"
    parts = words.resized(max(8, words.lanes)).pieces(8)
    return joined([f.call(name, dtype, 8, part, f.constant(1, I32)) for part in parts]).resized(words.lanes)


def _zipped(first: Value, second: Value) -> Value:
    return first.pick([lane + side * first.lanes for lane in range(first.lanes) for side in (0, 1)], second)


def interleaved(rows: Sequence[Value]) -> Value:
    """A byte of each of four rows in turn."""
    upper, lower = (_zipped(*pair).bitcast(I16) for pair in (rows[:2], rows[2:]))
    return _zipped(upper, lower).bitcast(rows[0].dtype)


def table_registers(table: Pointer) -> list[Value]:
    return [table.of(U8).at(start).load(16) for start in range(0, 256, 16)]


def look_up_bytes(table: Pointer, indices: Value) -> Value:
    """Among 256. An instruction looks among 64, and leaves alone the lanes whose index lies past them."""
    f, parts = indices.function, []
    registers = table_registers(table)
    for part in indices.resized(max(16, indices.lanes)).pieces(16):
        found = f.call("llvm.aarch64.neon.tbl4.v16i8", U8, 16, *registers[:4], part)
        for n in (4, 8, 12):
            found = f.call(
                "llvm.aarch64.neon.tbx4.v16i8", U8, 16, found, *registers[n : n + 4], part - 16 * n
            )
        parts.append(found)
    return joined(parts).resized(indices.lanes)
