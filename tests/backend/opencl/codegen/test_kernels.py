"""Each primitive against the interpreter, divided as for a small device and as for a large one."""

import numpy as np
import pytest

from neurun.backend.opencl.codegen.gemm.engines import Engine
from neurun.backend.opencl.codegen.gemm.tensor_cores import engine_for
from neurun.backend.opencl.codegen.gemm.tiling import Tiling
from neurun.backend.opencl.passes.narrow import taps_as_columns
from neurun.backend.opencl.target import OpenclTarget
from neurun.ir import expr as ex
from neurun.ir.expr import accumulator, constant, load
from neurun.ir.primitives import Contraction, Reduction, Window, WindowGeometry, assign, store
from neurun.ir.tensor import BOOL, F16, F32, I8, I16, I32, I64, U8, Tensor
from neurun.ir.view import View
from tests.support.interpreter import interpret
from tests.support.models import assert_same, random_array
from tests.support.opencl import check, force_tiling, loaded, opencl_backend, tensor_core_backend

# Few slots make long runs for each work-item; many make thin tiles, and cut reductions into parts.
DEVICES = [{"slots": 2}, {"slots": 500}]


def fresh(*shape, dtype=F32):
    return View.of(Tensor(shape, dtype))


def fixed(rng, *shape, dtype=F32):
    return View.of(Tensor.constant(random_array(rng, shape, dtype)))


def test_maps_over_strided_views(rng):
    source, joined = fresh(6, 20, 12), fresh(5, 11)
    indices = Tensor.constant(np.int32([[4], [0], [5]]))
    gathered = ex.lookup(source.at(1, 3).at(0, 0), ex.checked(load(indices), 6, 0) * 240)
    primitives = [
        assign(fresh(12, 6, 20), source.transpose([2, 0, 1])),
        assign(fresh(6, 20, 8), load(source.along(2, slice(1, 9))) * load(fresh(20, 1)) + load(fresh(8))),
        assign(fresh(6, 7, 12), source.along(1, slice(None, None, -3))),
        assign(joined.along(1, slice(3)), fresh(5, 3)),
        assign(joined.along(1, slice(3, None)), ex.position((5, 8), 1).cast(F32)),
        assign(fresh(3, 12), gathered),
        assign(fresh(), load(fresh()) + 1),
        assign(fresh(1001, 4, dtype=F16), load(fresh(1001, 4, dtype=F16)) * 2),
    ]
    assert check(opencl_backend(slots=2), primitives, rng, tolerance=0) == ["map"] * len(primitives)


def window(source, geometries, outputs, dtype=F32, **fields):
    shape = (source.shape[0], *outputs, source.shape[-1])
    return Window(
        shape, store(fresh(*shape, dtype=dtype), accumulator(dtype)), source, geometries, dtype, **fields
    )


@pytest.mark.parametrize("changes", DEVICES)
def test_windows(rng, changes):
    same, strided = WindowGeometry(3, leading_pad=1), WindowGeometry(3, 2, 2, 1)
    small = fresh(1, 9, 9, 5, dtype=U8)
    primitives = [
        window(fresh(2, 9, 8, 24), (same, same), (9, 8), weights=fixed(rng, 3, 3, 24)),
        window(small, (strided, same), (4, 9), I32, weights=fixed(rng, 3, 3, 5, dtype=I16), source_zero=99),
        window(fresh(1, 7, 7, 4, dtype=I8), (strided, strided), (3, 3), I32, combine="max"),
        window(fresh(1, 17, 17, 8), (same, same), (17, 17)),
        window(
            fresh(1, 10, 8, 3), (WindowGeometry(9), WindowGeometry(7, leading_pad=2)), (2, 6), combine="max"
        ),
    ]
    assert check(opencl_backend(**changes), primitives, rng) == ["depthwise"] * 2 + [
        "max pool",
        "add pool",
        "max pool",
    ]


def normalisation(source, axes):
    count = np.prod([source.shape[axis] for axis in axes])
    centred = load(source) - load(source).reduce("add") / count
    variance = (centred * centred).reduce("add") / count
    per_row = fresh(*(1 if axis in axes else extent for axis, extent in enumerate(source.shape)))
    stores = store(fresh(*source.shape), centred / ex.sqrt(variance)) + store(per_row, variance)
    return Reduction(source.shape, stores, axes)


def reduced(source, axes, combine):
    target = fresh(*(1 if axis in axes else n for axis, n in enumerate(source.shape)), dtype=source.dtype)
    return Reduction(source.shape, store(target, load(source).reduce(combine)), axes)


@pytest.mark.parametrize("changes", DEVICES)
def test_reductions(rng, changes):
    with_nan = fresh(5, 33)
    values = {with_nan.tensor: np.where(np.arange(165).reshape(5, 33) == 40, np.nan, 1).astype(F32)}
    primitives = [
        normalisation(fresh(7, 388), (1,)),
        normalisation(fresh(2, 90, 131, 12), (1, 2)),
        reduced(fresh(40001, dtype=I64), (0,), "add"),
        reduced(fresh(3, 5, 7, dtype=I8), (0, 2), "min"),
        reduced(fresh(6, 3, dtype=BOOL), (1,), "max"),
        reduced(with_nan, (1,), "max"),
    ]
    names = check(opencl_backend(**changes), primitives, rng, values)
    assert "partial reduction" in names or changes["slots"] == 2


@pytest.mark.parametrize("family", ["large mean", "ramp", "outlier first"])
def test_a_long_variance_takes_two_tasks_and_cancels_nothing(rng, family):
    source, variance = fresh(9001, 4), fresh(1, 4)
    data = rng.standard_normal(source.shape, F32)
    data += {"large mean": 3000, "ramp": np.arange(9001)[:, None], "outlier first": np.eye(9001, 4) * 1e4}[
        family
    ]
    centred = load(source) - load(source).reduce("add") / 9001
    drift = centred.reduce("add") / 9001
    stores = store(variance, (centred * centred).reduce("add") / 9001 - drift * drift)
    primitives = [Reduction(source.shape, stores, (0,))]
    segment, runner = loaded(opencl_backend(slots=500), primitives, {source.tensor: data}, rng)
    runner.run()
    assert [each.name for each in segment.kernels] == ["partial reduction", "reduction"]
    np.testing.assert_allclose(runner.outputs[0][0], data.var(0, dtype=float), 2e-6)


def test_rows_that_only_fill_a_tile_still_look_up_inside_the_table(rng):
    source, table = load(fresh(3, 10, dtype=I8)).cast(I32), View(fixed(rng, 256).tensor, (), ())
    gaps = ex.lookup(table, source.reduce("max") - source)
    check(opencl_backend(), [Reduction((3, 10), store(fresh(3, 10), gaps), (1,))], rng)


def product(source, weights, geometries=(WindowGeometry(),), outputs=None, dtype=F32, **fields):  # noqa: B008
    batch = source.shape[: -len(geometries) - 1]
    shape = (*batch, *(outputs or source.shape[-2:-1]), weights.shape[-1])
    weights = weights.broadcast_to((*batch, *(geometry.taps for geometry in geometries), *weights.shape[-2:]))
    result = (
        accumulator(dtype) + constant(np.arange(shape[-1], dtype=dtype)) + load(fresh(*shape, dtype=dtype))
    )
    return Contraction(
        shape, store(fresh(*shape, dtype=dtype), result), source, geometries, dtype, weights, **fields
    )


def float_products(rng):
    same, strided = WindowGeometry(3, leading_pad=1), WindowGeometry(3, 2, 2, 1)
    return [
        product(fresh(2, 7, 5, 12), fixed(rng, 3, 3, 12, 20), (same, same), (7, 5)),
        product(fresh(1, 9, 8, 3), fixed(rng, 3, 3, 3, 5), (strided, same), (4, 8)),
        product(fresh(3, 17, 22), fresh(3, 1, 9, 22).transpose([0, 1, 3, 2])),
        product(fresh(1, 960), fixed(rng, 960, 24, dtype=I8), scales=fixed(rng, 30, 24)),
    ]


@pytest.mark.parametrize("changes", DEVICES)
def test_contractions(rng, changes):
    same = WindowGeometry(3, leading_pad=1)
    quantised = fresh(1, 6, 6, 8, dtype=U8)
    primitives = [
        *float_products(rng),
        product(quantised, fixed(rng, 3, 3, 8, 7, dtype=I16), (same, same), (6, 6), I32, source_zero=130),
        product(fresh(2, 5, 40, dtype=I16), fixed(rng, 2, 1, 40, 8, dtype=I8), dtype=I64),
        product(fresh(5, 16, dtype=F16), fixed(rng, 16, 8, dtype=F16)),
    ]
    names = check(opencl_backend(**changes), primitives, rng)
    assert sum(name.startswith(("convolution", "product")) for name in names) == len(primitives)


def test_a_split_depth_is_summed_by_a_second_task(rng, monkeypatch):
    backend = opencl_backend(tensor_cores=False, group=64)
    force_tiling(monkeypatch, Tiling(2, 2, 4, 4, slices=4, splits=3, unroll=2))
    assert check(backend, float_products(rng)[:3], rng).count("sum of splits") == 3


@pytest.mark.parametrize(
    ("reduced", "tolerance", "engine"), [(False, 2e-6, "split tf32"), (True, 2e-3, "f16")]
)
def test_floats_on_tensor_cores(rng, monkeypatch, reduced, tolerance, engine):
    backend = tensor_core_backend(monkeypatch, reduced_precision=reduced)
    names = check(backend, float_products(rng)[::2], rng, tolerance=tolerance)
    assert [name.endswith(engine) for name in names] == [True, True]


def test_halves_are_loaded_eight_at_a_time(rng, monkeypatch):
    same = WindowGeometry(3, leading_pad=1)
    primitives = [
        product(fresh(1, 6, 5, 24, dtype=F16), fixed(rng, 3, 3, 24, 12), (same, same), (6, 5)),
        product(fresh(2, 17, 40, dtype=F16), fresh(2, 1, 40, 9, dtype=F16)),
        product(fresh(5, 24, dtype=F16).along(1, slice(4, 20)), fixed(rng, 16, 8)),
    ]
    names = check(tensor_core_backend(monkeypatch, reduced_precision=True), primitives, rng, tolerance=2e-3)
    assert [name.endswith("wide f16") for name in names] == [True, True, False]


@pytest.mark.parametrize(("dtype", "zero"), [(F32, 0), (I32, 7)])
def test_taps_as_columns(rng, dtype, zero):
    operands, geometries = F32 if dtype == F32 else I8, (WindowGeometry(2), WindowGeometry(5, 2, 3, 4))
    source, weights = fresh(2, 4, 21, 6, dtype=operands), fixed(rng, 2, 5, 6, 3, dtype=operands)
    convolution = product(source, weights, geometries, (3, 9), dtype, source_zero=zero)
    values = {}
    check(opencl_backend(), list(taps_as_columns(convolution)), rng, values)
    found = values.pop(result := convolution.stores[0].view.tensor)
    interpret([convolution], values)
    assert_same([found], [values[result]], 2e-6)


def test_split_products_keep_infinities_and_a_large_mean(rng, monkeypatch):
    source = fresh(3, 64)
    values = random_array(rng, source.shape) + 1000
    values[1, 7] = np.inf
    check(
        tensor_core_backend(monkeypatch), [product(source, fixed(rng, 64, 8))], rng, {source.tensor: values}
    )


def test_bytes_on_tensor_cores(rng, monkeypatch):
    geometries = (WindowGeometry(3, leading_pad=1),) * 2
    primitives = [
        product(
            fresh(1, 6, 5, depth, dtype=dtype),
            fixed(rng, 3, 3, depth, 12, dtype=I8),
            geometries,
            (6, 5),
            I32,
            source_zero=zero,
        )
        for dtype, depth, zero in [(I8, 8, -7), (U8, 3, 200)]
    ]
    assert [name[-4:] for name in check(tensor_core_backend(monkeypatch), primitives, rng)] == ["int8"] * 2


def test_a_zero_point_outside_the_bytes_is_not_wrapped(rng):
    primitive = product(fresh(1, 2, dtype=I8), fixed(rng, 2, 2, dtype=I8), dtype=I32, source_zero=128)
    check(opencl_backend(), [primitive], rng)
    assert engine_for(primitive, OpenclTarget(tensor_cores=True)) is Engine
