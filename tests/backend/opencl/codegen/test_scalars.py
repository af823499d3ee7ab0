import numpy as np
import pytest

from neurun.backend.opencl.codegen.scalars import needs_float64
from neurun.formulas.fixed_point import Multiplier, requantize, tabulated
from neurun.ir import expr as ex
from neurun.ir.expr import constant, load
from neurun.ir.operations import Op
from neurun.ir.primitives import Map, store
from neurun.ir.tensor import BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U32, U64, Tensor
from tests.support.opencl import check, opencl_backend


def one_map(*values):
    shape = next(e.value.shape for e in ex.walk(values) if e.op is Op.LOAD)
    return Map(shape, sum((store(Tensor(shape, value.dtype), value) for value in values), ()))


def all_pairs(numbers, dtype, values):
    """Two operands that meet in every combination."""
    grids = np.meshgrid(np.array(numbers, dtype), np.array(numbers, dtype))
    tensors = [Tensor(grid.shape, dtype) for grid in grids]
    values.update(zip(tensors, grids, strict=True))
    return map(load, tensors)


def comparisons(a, b):
    return [a < b, a <= b, a.equals(b), (a < b).cast(F32), ex.maximum(a, b), ex.minimum(a, b), a.cast(BOOL)]


def test_integer_operations_wrap_and_divide_as_defined(rng):
    values, maps = {}, []
    for dtype in (I8, U8, I16, I32, U32, I64, U64):
        info = np.iinfo(dtype)
        a, b = all_pairs([info.min, info.min + 1, -(info.min < 0), 0, 3, 77, info.max], dtype, values)
        count = b & (info.bits - 1)
        arithmetic = [a + b, a - b, a * b, a / b, -a, abs(a), a + info.min, a & b, a | b, a ^ b, ~a]
        casts = [a.cast(each) for each in (I8, U32, I64, F32)]
        maps.append(one_map(*arithmetic, a << count, a >> count, *casts, *comparisons(a, b)))
    a, b = all_pairs([False, True], BOOL, values)
    maps.append(one_map(a & b, a | b, a ^ b, ~a, a.cast(I32), ex.select(a, b, ~b), *comparisons(a, b)))
    check(opencl_backend(), maps, rng, values, tolerance=0)


def test_float_operations_are_exact_at_special_values(rng):
    backend, values, maps = opencl_backend(), {}, []
    for dtype in (F16, F32, F64)[: 2 + backend.target.float64]:
        a, b = all_pairs([-np.inf, -2.5, -0.3, 0, 0.5, 1.5, 1000.7, np.inf, np.nan], dtype, values)
        rounded = [each(a) for each in (ex.floor, ex.ceil, ex.round_even, ex.sqrt)]
        truncated = ex.select(abs(a) < 2000, a, 0).cast(I32)
        bits = ex.select(a.equals(a), a, 0).bitcast(np.dtype(f"u{dtype.itemsize}"))
        others = [truncated, bits, bits.bitcast(dtype), a.cast(F16), ex.maximum(a, -np.inf)]
        maps.append(one_map(a + b, a - b, a * b, a / b, -a, abs(a), *rounded, *others, *comparisons(a, b)))
    check(backend, maps, rng, values, tolerance=0)


@pytest.mark.parametrize("changes", [{}, {"exact_division": False}])
def test_division_is_correctly_rounded_and_nothing_is_contracted(rng, changes):
    a, b, c = (load(Tensor((20001,), F32)) for _ in range(3))
    check(opencl_backend(**changes), [one_map(a / b, a / 0.1, ex.sqrt(abs(a)), a * b + c)], rng, tolerance=0)


def test_elementary_functions(rng):
    a, b = (load(Tensor((101,), F32)) for _ in range(2))
    results = [each(a) for each in (ex.exp, ex.tanh, ex.erf, ex.sin, ex.cos)]
    check(opencl_backend(), [one_map(*results, ex.log(abs(a)), ex.power(abs(a), b), ex.fma(a, b, a))], rng)


def test_requantising_needs_no_float64(rng):
    sums = Tensor((501, 7), I32)
    values = {
        sums: (rng.integers(-(2**31), 2**31, sums.shape) >> rng.integers(0, 31, sums.shape)).astype(I32)
    }
    # Products with 0.1 and its like lie just beside a half, and rounding them to 53 bits lands on it.
    factors = np.array([0.5, 0.1, 0.3, 1 / 6, 3e-12, 1.7, 1e20])
    product = ex.round_product(load(sums), constant(factors))
    narrowed = requantize(load(sums), Multiplier.of(rng.uniform(1e-6, 0.4, 7)), -3, (-128, 127), I8)
    table = tabulated(narrowed, rng.integers(-128, 128, 256).astype(I8))
    primitive = one_map(product, ex.round_product(load(sums), constant(np.float64(0.7))), narrowed, table)
    assert not any(map(needs_float64, primitive.expressions()))
    assert needs_float64(load(sums).cast(F64))
    check(opencl_backend(float64=False), [primitive], rng, values)
