"""What each element of a product may lose, on both float engines."""

import numpy as np
import pytest

from neurun.backend.opencl.codegen.gemm.tiling import Problem, choose_tiling
from neurun.ir.expr import accumulator, load
from neurun.ir.primitives import Contraction, Reduction, Window, WindowGeometry, store
from neurun.ir.tensor import F32, Tensor
from neurun.ir.view import View
from tests.support.opencl import loaded, opencl_backend, tensor_core_backend
from tests.support.own_terms import LARGEST, breach, convolution_sums, data_families, matrix_sums, truth_of
from tests.support.primitives import run_runner


@pytest.fixture(params=["scalar", "split tf32"])
def engine(request):
    return request.param


@pytest.fixture
def backend(engine, monkeypatch):
    return opencl_backend(tensor_cores=False) if engine == "scalar" else tensor_core_backend(monkeypatch)


def layer(backend, shape, weights, fed=False):
    """Gives a function from data to sums, and its kernel's name. Weights are (channels, *taps, depth)."""
    source, output = Tensor(shape, F32), Tensor((*shape[:-1], len(weights)), F32)
    weights = np.moveaxis(np.asarray(weights, F32), 0, -1)
    held = Tensor(weights.shape, F32) if fed else Tensor.constant(weights)
    geometries = tuple(WindowGeometry(taps, leading_pad=(taps - 1) // 2) for taps in weights.shape[:-2]) or (
        WindowGeometry(),
    )
    stores, view = store(output, accumulator(F32)), View.of(held).insert_axis(0)
    product = Contraction(output.shape, stores, View.of(source), geometries, F32, view)
    return loaded_function(backend, product, {held: weights})


def loaded_function(backend, primitive, values):
    segment, runner = loaded(backend, [primitive], values, np.random.default_rng(0))
    others = [each.copy() for each in runner.inputs[1:]]
    return lambda data: run_runner(runner, [data, *others])[0], segment.kernels[0].name


def breaches(run, sums, families, weights):
    weights = np.asarray(weights, F32)
    datas = {name: np.asarray(data, F32) for name, data in families.items()}
    found = {name: breach(run(data), truth_of(sums, data, weights)) for name, data in datas.items()}
    return {name: text for name, text in found.items() if text}


@pytest.mark.parametrize("fed", [False, True])
def test_awkward_data(backend, engine, rng, fed):
    shape, weights = (1, 6, 7, 6), rng.standard_normal((11, 3, 3, 6)) / 8
    run, name = layer(backend, shape, weights, fed)
    families = data_families(rng, shape) | {"largest": LARGEST * (rng.random(shape) < 0.01)}
    assert name.endswith(engine) and not breaches(run, convolution_sums, families, weights)


@pytest.mark.parametrize("fed", [False, True])
def test_padding_never_meets_an_infinite_weight(backend, rng, fed):
    shape, weights = (1, 5, 4, 3), rng.random((4, 3, 2, 3))
    weights[0, 0, 0, 0], weights[1, 2, 1, 2], weights[2, 0, 1, 1] = np.inf, -np.inf, np.nan
    run, _ = layer(backend, shape, weights, fed)
    assert not breaches(run, convolution_sums, {"positive": 1 + rng.random(shape)}, weights)


@pytest.mark.parametrize(
    ("data_size", "weight_size"), [(1e-39, 1e30), (1e30, 1e-39), (1e-44, 1e20), (1e-19, 1e-17)]
)
def test_subnormal_operands_keep_their_bits(backend, rng, data_size, weight_size):
    weights = rng.standard_normal((8, 24)) * weight_size
    run, _ = layer(backend, (16, 24), weights)
    assert not breaches(run, matrix_sums, {"tiny": rng.standard_normal((16, 24)) * data_size}, weights)


def test_a_tiny_operand_among_ordinary_weights(backend, rng):
    weights = rng.uniform(1000.1, 1000.9, (8, 24))
    run, _ = layer(backend, (16, 24), weights)
    assert not breaches(run, matrix_sums, {"tiny": rng.uniform(1e-40, 2e-40, (16, 24))}, weights)


@pytest.mark.parametrize("fed", [False, True])
def test_whole_numbers_are_exact(backend, rng, fed):
    """Each column of weights, and each family of data, has numbers of its own length."""
    shape, lengths = (48, 40), np.arange(1, 25)
    weights = rng.integers(2 ** (lengths - 1), 2**lengths, (shape[1], 24)).T * rng.choice([-1, 1], (24, 1))
    run, _ = layer(backend, shape, weights, fed)
    families = {
        f"{terms} of {bits} bits": rng.integers(-(2**bits) + 1, 2**bits, shape)
        * (rng.random(shape).argsort() < terms)
        for bits in lengths
        for terms in (1, 2, 40)
    }
    assert not breaches(run, matrix_sums, families, weights)


def test_a_whole_sum_just_below_the_limit_is_exact(backend):
    data, weights = np.full((16, 9), 2**21 - 1), np.ones((8, 9))
    data[:, -1] = np.arange(16) % 8
    run, _ = layer(backend, data.shape, weights)
    assert not breaches(run, matrix_sums, {"high parts that round up": data}, weights)


def steadily_rounded(shape):
    """After the first term, each addition to a running sum loses all that it can."""
    data = np.full(shape, 2.0**-31)
    data[:, 0] = 1
    return {"equal": np.full(shape, 0.1), **{f"lost {n}": np.minimum(data * 2**n, 1) for n in (0, 3, 7)}}


def test_a_deep_product_stays_within_the_bound():
    shape, weights = (64, 8000), np.ones((64, 8000))
    run, _ = layer(opencl_backend(slots=1, tensor_cores=False), shape, weights)
    assert not breaches(run, matrix_sums, steadily_rounded(shape), weights)


@pytest.mark.parametrize("depth", [5000, 10**5, 10**8])
def test_no_depth_makes_a_long_running_sum(engine, depth):
    problem = Problem(engine, 1, 4096, 4096, depth, 4, gathered=False, padded=False, rounded=True)
    tiling, _ = choose_tiling(problem, opencl_backend().target)
    steps = depth / (tiling.slices * tiling.splits) / (1 if engine == "scalar" else 16)
    assert steps * 2.0**-24 < 4e-5


def test_a_long_window_and_a_long_row_stay_within_the_bound():
    taps, backend = 2**18 + 5, opencl_backend(slots=1, group=1)
    source, output = View.of(Tensor((1, taps, 1), F32)), Tensor((1, 1, 1), F32)
    ones = View.of(Tensor.constant(np.ones((taps, 1), F32)))
    for primitive in (
        Window(
            output.shape, store(output, accumulator(F32)), source, (WindowGeometry(taps),), F32, weights=ones
        ),
        Reduction(source.shape, store(output, load(source).reduce("add")), (1,)),
    ):
        run, _ = loaded_function(backend, primitive, {})
        for name, data in steadily_rounded((1, taps)).items():
            data = data.astype(F32)[..., None]
            assert run(data).item() == pytest.approx(data.sum(dtype=float), 5e-5), name
