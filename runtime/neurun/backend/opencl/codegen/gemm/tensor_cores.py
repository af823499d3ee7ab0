"""The engines for NVIDIA's tensor cores."""

from __future__ import annotations

from itertools import chain, count

import numpy as np

from neurun.backend.opencl.codegen.gemm.engines import Engine, Quad, Results
from neurun.backend.opencl.codegen.kernel import OCTET
from neurun.backend.opencl.target import OpenclTarget
from neurun.ir.primitives import Contraction
from neurun.ir.tensor import F16, F32, I8, I32, U8

TF32_BITS = "0xFFFFE000u"
SMALLEST_SPLIT = 2.0**-103  # Below this, a float's low part may be subnormal, and TF32 drops most of it.
LIFT = 2.0**24  # Takes any float above that.
HIGH, LOW = 0, 1  # The parts of a split float.


def _mma(name: str, variant: str, sums: str, words: int) -> str:
    """A function around one instruction. Its right operand has `words` registers, and its left double."""
    letter = "f" if sums == "float" else "r"
    right = ["b.x", "b.y"] if words == 2 else ["b"]
    groups = [
        [f'"={letter}"({lane})' for lane in "xyzw"],
        [f'"r"(a.{lane})' for lane in "xyzw"[: 2 * words]],
        [f'"r"({word})' for word in right],
        [f'"{letter}"(c.{lane})' for lane in "xyzw"],
    ]
    numbers = count()
    registers = ", ".join("{" + ", ".join(f"%{next(numbers)}" for _ in group) + "}" for group in groups)
    return f"""
{sums}4 {name}(uint{2 * words} a, {"uint2" if words == 2 else "uint"} b, {sums}4 c) {{
  {sums} x, y, z, w;
  asm volatile("mma.sync.aligned.{variant} {registers};"
      : {", ".join(groups[0])} : {", ".join(chain(*groups[1:]))});
  return ({sums}4)(x, y, z, w);
}}
"""


TENSOR_PRELUDE = (
    _mma("mma_tf32", "m16n8k8.row.col.f32.tf32.tf32.f32", "float", 2)
    + _mma("mma_f16", "m16n8k16.row.col.f32.f16.f16.f32", "float", 2)
    + _mma("mma_char", "m16n8k16.row.col.s32.s8.s8.s32", "int", 1)
    + _mma("mma_uchar", "m16n8k16.row.col.s32.u8.s8.s32", "int", 1)
    + """
uint pack_halves(float low, float high) {
  uint pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
"""
)


class TensorEngine(Engine):
    """A team is a warp, and each instruction covers two of its rows.

    The instructions want other parts of K in each work-item, but a sum does not care how K is ordered,
    as long as both operands agree.
    """

    team = 32
    side = 8
    k = 16
    blocks = ((2, 1), (2, 2), (2, 3), (2, 4), (2, 6), (4, 1), (4, 2), (4, 3), (4, 4), (6, 2), (8, 1), (8, 2))
    unrolls = (1, 2, 3, 4, 6)
    most_quads = 20
    loads_ahead = True
    abreast = 2

    def _zeros(self, rows: int, columns: int) -> dict[tuple[int, int], str]:
        places = [(row, column) for row in range(0, rows, 2) for column in range(columns)]
        return {place: self.kernel.declare(f"{self.kernel.ctype(self.dtype)}4", "0") for place in places}

    def results(self) -> Results:
        return {
            (row + half, column): [f"{total}.{lane}" for lane in lanes]
            for (row, column), total in self.sums.items()
            for half, lanes in enumerate(("xy", "zw"))
        }


class HalfEngine(TensorEngine):
    """Rounds the operands to float16 and sums in float32."""

    name = "f16"

    def _halves(self, quad: Quad) -> str:
        if quad.dtype == F16:
            return quad.packed
        return self.kernel.let(
            "uint2", "(uint2)(pack_halves({}, {}), pack_halves({}, {}))".format(*quad.values)
        )

    def multiply(self, rows: list[Quad], columns: list[Quad]) -> None:
        for (row, column), total in self.sums.items():
            upper, lower = self._halves(rows[row]), self._halves(rows[row + 1])
            left = f"(uint4)({upper}.x, {lower}.x, {upper}.y, {lower}.y)"
            self.kernel.emit(f"{total} = mma_f16({left}, {self._halves(columns[column])}, {total});")


class WideHalfEngine(HalfEngine):
    """For operands that are stored in float16: one load feeds two instructions."""

    name = "wide f16"
    depth = OCTET
    k = 32
    most_quads = 16

    def multiply(self, rows: list[Quad], columns: list[Quad]) -> None:
        for pair in ("lo", "hi"):
            super().multiply(
                *([Quad([], f"{each.packed}.{pair}", F16) for each in side] for side in (rows, columns))
            )


class ByteEngine(TensorEngine):
    """Multiplies the bytes as they are stored, and takes the zero point's own product off at the end."""

    name = "int8"

    def _begin(self) -> None:
        self.excess = self._zeros(1 if self.contraction.source_zero else 0, self.columns)

    def multiply(self, rows: list[Quad], columns: list[Quad]) -> None:
        mma, emit = f"mma_{self.kernel.ctype(self.contraction.source.dtype)}", self.kernel.emit
        for (row, column), total in self.sums.items():
            left = f"(uint2)({rows[row].packed}, {rows[row + 1].packed})"
            emit(f"{total} = {mma}({left}, {columns[column].packed}, {total});")
        zeros = f"(uint2)({self.contraction.source_zero % 256 * 0x01010101}u)"
        for (_, column), total in self.excess.items():
            emit(f"{total} = {mma}({zeros}, {columns[column].packed}, {total});")

    def results(self) -> Results:
        for (_, column), total in self.sums.items() if self.excess else ():
            self.kernel.emit(f"{total} = as_int4(as_uint4({total}) - as_uint4({self.excess[0, column]}));")
        return super().results()


class SplitEngine(TensorEngine):
    """Float32 accuracy from three TF32 products: high * high, high * low and low * high.

    Operands are lifted so that none is subnormal. An infinite one has a NaN for its low part, and a huge
    one overflows, so the sum gives up by itself. It is made to where whole numbers might not be exact.
    """

    name = "split tf32"
    gives_up = True

    def _begin(self) -> None:
        self.corrections = self._zeros(self.rows, self.columns)
        self.weight_lift = 1.0 if self.ordinary_weights else LIFT
        # The largest size in each row, then in each column.
        watched = 0 if self.ordinary_weights else self.rows + self.columns
        self.peaks = [self.kernel.declare("float", "0") for _ in range(watched)]

    def _float(self, value: float) -> str:
        return self.kernel.literal(np.float32(value))

    def _split(self, values: list[str], lift: float, nudge: float = 0) -> tuple[str, str]:
        """The high part is truncated after growing by a share of `nudge`, which nearly rounds it."""
        bits, floats, let = f"uint{len(values)}", f"float{len(values)}", self.kernel.let
        whole = let(floats, f"({floats})({', '.join(values)})")
        if lift == 1:  # NVIDIA's compiler would keep a multiplication by one.
            high = let(bits, f"as_{bits}({whole}) & {TF32_BITS}")
            return high, let(bits, f"as_{bits}({whole} - as_{floats}({high}))")
        high = let(bits, f"as_{bits}({whole} * {self._float(lift * (1 + nudge))}) & {TF32_BITS}")
        low = f"fma({whole}, ({floats})({self._float(lift)}), -as_{floats}({high}))"
        return high, let(bits, f"as_{bits}({low})")

    def _parts(self, rows: list[Quad], column: Quad, lanes: tuple[int, int]) -> list[tuple[str, str]]:
        """Rounding the left side keeps the dropped low * low from always having the product's sign."""
        left = self._split([row.values[lane] for lane in lanes for row in rows], LIFT, 2**-11.5)
        return [left, self._split([column.values[lane] for lane in lanes], self.weight_lift)]

    def multiply(self, rows: list[Quad], columns: list[Quad]) -> None:
        emit = self.kernel.emit
        for peak, quad in zip(self.peaks, rows + columns, strict=False):
            for value in quad.values:
                emit(f"{peak} = fmax({peak}, fabs({value}));")
        # Tensor cores truncate their sums, so each main product is added to the total outside them.
        products = {place: self.kernel.declare("float4", "0") for place in self.sums}
        for lanes in ((0, 1), (2, 3)):
            operands = {
                (row, column): self._parts(rows[row : row + 2], columns[column], lanes)
                for row, column in self.sums
            }
            for sums, a, b in (
                (self.corrections, LOW, HIGH),
                (products, HIGH, HIGH),
                (self.corrections, HIGH, LOW),
            ):
                for place, (left, right) in operands.items():
                    emit(f"{sums[place]} = mma_tf32({left[a]}, {right[b]}, {sums[place]});")
        for place, total in self.sums.items():
            emit(f"{total} += {products[place]};")

    def results(self) -> Results:
        drop = self._float(1 / (LIFT * self.weight_lift))
        for place, total in self.sums.items():
            self.kernel.emit(f"{total} = ({total} + {self.corrections[place]}) * {drop};")
            if self.peaks:
                self._doubt_whole_numbers(*place, total)
        return super().results()

    def _doubt_whole_numbers(self, row: int, column: int, total: str) -> None:
        """A product of whole numbers is exact below 2^22. High parts may take a sum near 2^24 past it."""
        left = f"as_uint4((float4)({self.peaks[row]}, {self.peaks[row + 1]}, 0, 0))"
        right = f"as_uint2((float2)({self.peaks[self.rows + column]}, 0))"
        terms = self.kernel.declare("float4", f"mma_tf32({left}, {right}, (float4)(0))")  # None is larger.
        size = self.kernel.declare("float4", f"fabs({total})")
        large = f"(fmax({terms}, {size} / 2) >= 0x1p22f)"
        whole = f"({size} == rint({size})) & ({size} < 0x1.1p24f)"
        self.kernel.emit(f"{total} = {large} & {whole} ? (float4)(NAN) : {total};")


ENGINES = {each.name: each for each in (Engine, HalfEngine, WideHalfEngine, ByteEngine, SplitEngine)}


def _is_stored_in_halves(contraction: Contraction) -> bool:
    """Constant float32 weights are, once they are packed."""
    source, weights = contraction.source, contraction.weights
    in_octets = not any(each % OCTET for each in (*source.strides[:-1], source.offset, contraction.k_per_tap))
    halved = weights.dtype == F16 or (weights.dtype == F32 and weights.tensor.data is not None)
    return source.dtype == F16 and source.strides[-1] == 1 and in_octets and halved and not contraction.scales


def engine_for(contraction: Contraction, target: OpenclTarget) -> type[Engine]:
    source, weights = contraction.source.dtype, contraction.weights.dtype
    if target.tensor_cores and contraction.dtype == F32:
        halves = target.reduced_precision or (source == weights == F16 and not contraction.scales)
        if halves and _is_stored_in_halves(contraction):
            return WideHalfEngine
        return HalfEngine if halves else SplitEngine
    if target.tensor_cores and contraction.dtype == I32 and source in (I8, U8) and weights == I8:
        # A recurrent layer's zero point may lie outside its type.
        return (
            ByteEngine if np.iinfo(source).min <= contraction.source_zero <= np.iinfo(source).max else Engine
        )
    return Engine
