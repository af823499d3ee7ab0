"""Each scalar operation in OpenCL C. A float16 is held in a float, and a bool in a uchar as 0 or 1."""

from __future__ import annotations

import numpy as np

from neurun.backend.opencl.target import OpenclTarget
from neurun.ir.expr import Expr
from neurun.ir.operations import COMBINING, Combiner, Op, Operation
from neurun.ir.tensor import BOOL, F16, F32, F64

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_WRAPPING = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.SHL: "<<"}
_INFIX = {
    Op.AND: "&",
    Op.OR: "|",
    Op.XOR: "^",
    Op.SHR: ">>",
    Op.LT: "<",
    Op.LE: "<=",
    Op.EQ: "==",
    Op.DIV: "/",
}
_FUNCTIONS = {Op.ROUND_EVEN: "rint", Op.ABS: "fabs", Op.FAST_EXP: "exp"}

_HELPERS = """
float from_half(ushort bits) { return vload_half(0, (const private half*)&bits); }
ushort to_half(float value) { ushort bits; vstore_half_rte(value, 0, (private half*)&bits); return bits; }

int checked(int inside, global int* fault, int number) {
  if (inside) return 1;
  atomic_max(fault, INT_MAX - number);
  return 0;
}

// The 85-bit product is rounded to a double's 53 bits, then to an integer.
int round_product(int integer, ulong factor) {
  ulong size = abs(integer), mantissa = (factor & 0xFFFFFFFFFFFFFUL) | 0x10000000000000UL;
  ulong high = mul_hi(size, mantissa), low = size * mantissa;
  int excess = high ? 75 - (int)clz(high) : max(11 - (int)clz(low), 0);
  if (excess) {
    ulong dropped = low << (64 - excess);
    low = high << (64 - excess) | low >> excess;
    low += (dropped | (low & 1)) > 0x8000000000000000UL;
  }
  int point = clamp(1075 - (int)(factor >> 52) - excess, 1, 63);
  int rounded = (int)min(((low >> (point - 1)) + 1) >> 1, 1UL << 30);
  return integer < 0 ? -rounded : rounded;
}
"""

_PTX_HELPERS = """
uint shuffle_xor(uint word, int lanes) {
  uint other;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=r"(other) : "r"(word), "r"(lanes));
  return other;
}
uint4 load_once(global const void* place) {
  uint x, y, z, w;
  ulong policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("ld.global.nc.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
      : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(place), "l"(policy));
  return (uint4)(x, y, z, w);
}
"""

_NATIVE_DIVISION = """
// Zeros are common, and would send NVIDIA's division down its slow path.
float divide(float a, float b) {
  float quotient = (a == 0 ? 0x1p-30f : a) / b;
  return a == 0 ? a * quotient : quotient;
}
#define square_root sqrt
"""

# OpenCL allows these an error of three last places. Exact residuals from fma choose the nearest float.
_CORRECTED_DIVISION = """
float divide(float a, float b) {
  float rough = a / b, close = rough + fma(-rough, b, a) / b, miss = fma(-close, b, a);
  float other = nextafter(close, (miss < 0) == (b < 0) ? INFINITY : -INFINITY);
  if (!isnormal(rough) || !isnormal(close)) return rough;
  return fabs(fma(-other, b, a)) < fabs(miss) ? other : close;
}

float square_root(float x) {
  float rough = sqrt(x), close = rough + fma(-rough, rough, x) / (2 * rough);
  float above = nextafter(close, INFINITY), below = nextafter(close, 0.0f);
  if (!isnormal(rough)) return rough;
  return fma(close, above, -x) < 0 ? above : fma(close, below, -x) >= 0 ? below : close;
}
"""


def prelude(target: OpenclTarget) -> str:
    """What the operations call. Only `multiply_add` may be contracted."""
    fused = "fma(a, b, c)" if target.ptx else "a * b + c"
    return "\n".join(
        [
            "#pragma OPENCL EXTENSION cl_khr_fp64 : enable" if target.float64 else "",
            "#pragma OPENCL FP_CONTRACT ON",
            f"float multiply_add(float a, float b, float c) {{ return {fused}; }}",
            "#pragma OPENCL FP_CONTRACT OFF",
            _HELPERS,
            _PTX_HELPERS if target.ptx else "",
            _NATIVE_DIVISION if target.exact_division else _CORRECTED_DIVISION,
        ]
    )


def stored_type(dtype: np.dtype, target: OpenclTarget) -> str:
    """A device without float64 can still carry its bits, to `round_product` or to another tensor."""
    if dtype == F32 or (dtype == F64 and target.float64):
        return "float" if dtype == F32 else "double"
    return ("" if dtype.kind == "i" else "u") + _INTEGERS[dtype.itemsize]


def value_type(dtype: np.dtype, target: OpenclTarget) -> str:
    return "float" if dtype == F16 else stored_type(dtype, target)


def needs_float64(expr: Expr) -> bool:
    carries = (Op.CONST, Op.LOAD, Op.LOOKUP, Op.SELECT, Op.BITCAST, Op.ROUND_PRODUCT, Op.REQUANTIZE_ONCE)
    return expr.op not in carries and any(each.dtype == F64 for each in (expr, *expr.args))


def literal(value: np.generic, target: OpenclTarget) -> str:
    number = np.asarray(value, F32 if value.dtype == F16 else value.dtype)
    ctype = value_type(value.dtype, target)
    if ctype == "float" and np.isfinite(number):
        return f"({float(number).hex()}f)"
    bits = int(number.view(f"u{number.itemsize}"))
    return f"as_{ctype}((u{_INTEGERS[number.itemsize]}){bits:#x}UL)"


def is_below(index: str, dtype: np.dtype, limit: int) -> str:
    """Whether an integer is in [0, limit). It compares 32 bits at a time: Mesa gets 64 wrong."""
    if dtype.itemsize <= 4:
        return f"(uint){index} < {min(limit, int(np.iinfo(dtype).max) + 1)}u"
    if limit < 2**32:
        return f"(uint)((ulong){index} >> 32) == 0 && (uint){index} < {limit}u"
    return f"(ulong){index} < {limit}UL"


def combine(how: Combiner, dtype: np.dtype, first: str, second: str, target: OpenclTarget) -> str:
    """One step of a reduction, in which a NaN always wins."""
    if how in ("max", "min") and dtype.kind == "f":
        return f"{second} {'>' if how == 'max' else '<'} {first} || isnan({second}) ? {second} : {first}"
    return _arithmetic(COMBINING[how], dtype, [first, second], target)


def multiply_add(dtype: np.dtype, left: str, right: str, addend: str, target: OpenclTarget) -> str:
    if dtype in (F16, F32):
        return f"multiply_add({left}, {right}, {addend})"
    return _arithmetic(
        Op.ADD, dtype, [f"({_arithmetic(Op.MUL, dtype, [left, right], target)})", addend], target
    )


def render(expr: Expr, args: list[str], target: OpenclTarget) -> str:
    """An operation that touches no memory, given its arguments' names."""
    match expr.op:
        case Op.CONST:
            return literal(expr.value, target)
        case Op.SELECT:
            return "{} ? {} : {}".format(*args)
        case Op.BITCAST:
            bits = f"to_half({args[0]})" if expr.args[0].dtype == F16 else args[0]
            cast = f"as_{stored_type(expr.dtype, target)}({bits})"
            return f"from_half({cast})" if expr.dtype == F16 else cast
        case Op.MULTIPLY_HIGH:
            return f"(int)((long)((ulong)((long){args[0]} * {args[1]}) + {args[2]}) >> {expr.value})"
        case Op.ROUND_PRODUCT:
            return f"round_product({args[0]}, as_ulong({args[1]}))"
        case Op.CAST:
            text = args[0]
        case Op.FMA:
            text = multiply_add(expr.dtype, args[0], args[1], args[2], target)
        case _:
            text = _arithmetic(expr.op, expr.args[0].dtype, args, target)
    if expr.dtype == F16:
        return f"from_half(to_half({text}))"
    return f"({text}) != 0" if expr.dtype == BOOL else text


def _arithmetic(op: Operation, dtype: np.dtype, args: list[str], target: OpenclTarget) -> str:
    first, second = args[0], args[-1]
    if op in (Op.MAX, Op.MIN):
        return f"{second} {'>' if op is Op.MAX else '<'} {first} ? {second} : {first}"
    if dtype == BOOL and op is Op.ADD:
        return f"{first} | {second}"
    if dtype.kind != "f":
        # Signed overflow is undefined, so whatever may wrap is done unsigned.
        ctype, unsigned = value_type(dtype, target), "ulong" if dtype.itemsize == 8 else "uint"
        negated = f"({ctype})-({unsigned}){first}"
        if op in _WRAPPING:
            return f"({ctype})(({unsigned}){first} {_WRAPPING[op]} ({unsigned}){second})"
        if op is Op.DIV:
            by_minus_one = f"{second} == -1 ? {negated} : " if dtype.kind == "i" else ""
            return f"{second} == 0 ? 0 : {by_minus_one}{first} / {second}"
        if op in (Op.NEG, Op.ABS):
            return negated if op is Op.NEG else f"{first} < 0 ? {negated} : {first}"
        if op in (Op.FLOOR, Op.CEIL, Op.ROUND_EVEN):
            return first
    elif op in (Op.DIV, Op.SQRT) and dtype != F64:
        return f"divide({first}, {second})" if op is Op.DIV else f"square_root({first})"
    if symbol := (_WRAPPING | _INFIX).get(op):
        return f"{first} {symbol} {second}"
    return f"-{first}" if op is Op.NEG else f"{_FUNCTIONS.get(op, op.name)}({', '.join(args)})"
