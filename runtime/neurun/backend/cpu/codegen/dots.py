"""The multiply-add instructions that a GEMM can be built on."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from neurun.backend.cpu.codegen.signs import shift_of
from neurun.backend.cpu.llvm.values import Value, mangled
from neurun.backend.cpu.target import Target
from neurun.ir.tensor import F16, I8, I16, I32, U8


class Dot(NamedTuple):
    """`apply(target, sums, source, weights)` adds `group` products of neighbours to each lane of the sums."""

    source: np.dtype | None  # None where any type is converted on the way.
    weights: np.dtype | None
    group: int
    apply: Callable[[Target, Value, Value, Value], Value]
    mixes_lanes: bool = False  # Products land in other lanes than their own, so all must share a column.


def _plain(target: Target, sums: Value, source: Value, weights: Value) -> Value:
    if sums.dtype.kind == "f":
        return sums.function.generic("fmuladd", source, weights.cast(sums.dtype), sums)
    return sums + weights.cast(sums.dtype) * source.cast(sums.dtype)  # Only the last can be a lane.


def _x86_bytes(target: Target, sums: Value, source: Value, weights: Value) -> Value:
    return sums.function.call(
        f"llvm.x86.avx512.vpdpbusd.{32 * sums.lanes}", I32, sums.lanes, sums, source, weights
    )


def _arm_bytes(target: Target, sums: Value, source: Value, weights: Value) -> Value:
    name = f"llvm.aarch64.neon.sdot.{mangled(sums)}.{mangled(source)}"
    return sums.function.call(name, I32, sums.lanes, sums, weights, source)  # Only the last can be a lane.


def multiply_matrices(sums: Value, source: Value, weights: Value) -> Value:
    """Two rows of eight bytes times two columns."""
    return sums.function.call("llvm.aarch64.neon.smmla.v4i32.v16i8", I32, 4, sums, source, weights)


def _arm_widened_bytes(target: Target, sums: Value, source: Value, weights: Value) -> Value:
    """Two products fit int16 if no weight is -128."""
    f, halves = sums.function, zip(source.pieces(8), weights.pieces(8), strict=True)
    low, high = (f.call("llvm.aarch64.neon.smull.v8i16", I16, 8, *each) for each in halves)
    return sums + f.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", I32, 4, low + high)


def _x86_words(target: Target, sums: Value, source: Value, weights: Value) -> Value:
    f, bits = sums.function, 32 * sums.lanes
    if has_vnni(target):
        return f.call(f"llvm.x86.avx512.vpdpwssd.{bits}", I32, sums.lanes, sums, source, weights)
    name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
    return sums + f.call(f"llvm.x86.{name}", I32, sums.lanes, source, weights)


DOTS = {
    "plain": Dot(None, None, 1, _plain),
    "half": Dot(F16, F16, 1, _plain),
    "vnni": Dot(U8, I8, 4, _x86_bytes),
    "sdot": Dot(I8, I8, 4, _arm_bytes),
    "smull": Dot(I8, I8, 4, _arm_widened_bytes, mixes_lanes=True),
    "int16": Dot(I16, I16, 2, _x86_words),
    "smlal": Dot(I16, I16, 1, _plain),
}


def has_vnni(target: Target) -> bool:
    return not target.features.isdisjoint({"avx512vnni", "avxvnni"})


def byte_dot(target: Target) -> str | None:
    return "vnni" if has_vnni(target) else "sdot" if "dotprod" in target.features else None


def word_dot(target: Target) -> str:
    return "int16" if target.is_x86 else "smlal"


def widening_byte_dot(target: Target) -> str | None:
    """For a target with no `byte_dot`."""
    return "smull" if target.architecture == "aarch64" and not byte_dot(target) else None


def flipped_zero(dot: Dot, source: np.dtype, zero: int) -> int:
    """The zero point of a source after `with_signedness`."""
    if dot.group != 4 or dot.source == source:
        return zero
    return zero + shift_of(source)


def with_signedness(dot: Dot, values: Value) -> Value:
    """Bytes of the other signedness than the instruction takes have their top bit flipped."""
    if dot.source is None or dot.source == values.dtype:
        return values
    return (values.bitcast(I32) ^ -0x7F7F7F80).bitcast(dot.source)


def multiply_pairs(target: Target, sums: Value, source: Value, weights: Value) -> Value:
    """sums + source * weights for int32 lanes that hold 16-bit values, the weights with a zero upper half."""
    if target.is_x86 and sums.lanes >= 4:
        return _x86_words(target, sums, source.bitcast(I16), weights.bitcast(I16))
    return sums + source.cast(I16).cast(I32) * weights.cast(I16).cast(I32)
