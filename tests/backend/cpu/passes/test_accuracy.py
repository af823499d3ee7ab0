"""When each fast algorithm is used, and its integer results. test_own_terms.py judges its floats."""

from dataclasses import replace

import numpy as np
import pytest

from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.codegen.dots import byte_dot
from neurun.backend.cpu.target import Core
from neurun.config import Tuning
from neurun.formulas.fixed_point import Multiplier, requantize, requantize_once
from neurun.ir.expr import constant, load
from neurun.ir.primitives import assign
from neurun.ir.tensor import F32, I8, I16, I32, U8, Tensor
from neurun.plan.backend import Control
from tests.support.interpreter import interpret
from tests.support.models import random_array
from tests.support.primitives import check, convolution, graph_of, run_runner


def vector_backend(**tuning):
    """Without AMX, which is sooner than any Winograd for integers."""
    backend = CpuBackend(Tuning(**tuning))
    backend.target = backend.target._replace(features=backend.target.features - {"amx-int8"})
    return backend


def transforms_integers():
    """Arm's dot product of bytes is sooner than Winograd in int16."""
    target = vector_backend().target
    return target.is_x86 or not byte_dot(target)


def awkward_inputs(rng, shape, spread):
    x = rng.standard_normal(shape)
    yield from (x, x * 1e-6, x * 1e4, x + 1000, np.maximum(x, 0), x * spread, x / spread)
    yield x * (rng.random(shape) < 0.01)


@pytest.mark.parametrize("dtype", [F32, I8])
def test_a_dilated_convolution_is_transformed_by_phases(dtype):
    rng = np.random.default_rng(0)
    conv = convolution(Tensor((2, 30, 42, 64), dtype), random_array(rng, (3, 3, 64, 96), dtype), dilation=2)
    names = check(vector_backend(threads=2), [conv], rng)
    assert ("winograd input" in names) == (dtype == F32 or transforms_integers())


@pytest.mark.parametrize(("channels", "taps"), [(3000, 1), (800, 2)])
def test_a_deep_product_is_cut_into_blocks_that_each_see_its_whole_prologue(channels, taps):
    rng, source = np.random.default_rng(0), Tensor((1, 7 * taps, 7 * taps, channels), F32)
    gate = assign(source, load(Tensor(source.shape, F32)) * load(Tensor((channels,), F32)))
    conv = convolution(source, random_array(rng, (taps, taps, channels, 80)), stride=taps, finish=abs)
    backend = vector_backend(threads=2)
    backend.target = backend.target._replace(caches=backend.target.caches._replace(l2_block_bytes=300 << 10))
    assert sum("product" in name for name in check(backend, [gate, conv], rng)) >= 3


@pytest.mark.parametrize("residual", [False, True])
def test_a_gate_joins_the_scaling_of_rows_unless_its_result_is_read_again(residual):
    rng, backend = np.random.default_rng(0), CpuBackend(Tuning(threads=2))
    if not backend.target.has_masks:
        pytest.skip("paired products need 32 vector registers")
    backend.target = backend.target._replace(core=Core(spare_adders=True))
    gated = Tensor((2, 14, 14, 200), F32)
    gate = assign(
        gated,
        load(Tensor(gated.shape, F32)) * load(Tensor((200,), F32)) + constant(random_array(rng, gated.shape)),
    )
    weights = random_array(rng, (1, 1, 200, 200))
    conv = convolution(gated, weights, finish=lambda total: total + load(gated) if residual else total)
    names = check(backend, [gate, conv], rng)
    assert "scale rows" in names and ("elementwise" in names) == residual


@pytest.mark.parametrize("spare_adders", [False, True])
def test_reduced_precision_rounds_to_about_three_digits(spare_adders):
    rng, backend = np.random.default_rng(0), CpuBackend(Tuning(reduced_precision=True))
    if not backend.target.is_x86:
        pytest.skip("only x86 has a faster product of int16")
    backend.target = backend.target._replace(core=Core(spare_adders=spare_adders))
    conv = convolution(Tensor((1, 14, 14, 256), F32), rng.standard_normal((1, 1, 256, 256), F32))
    graph = graph_of([conv])
    runner = backend.compile(graph).load(Control())
    for x in awkward_inputs(rng, graph.inputs[0].shape, 100.0 ** rng.integers(0, 2, 256)):
        expected = interpret([conv], {graph.inputs[0]: x.astype(F32)})[graph.outputs[0]]
        assert 1e-5 < np.abs(run_runner(runner, [x])[0] - expected).max() / np.abs(expected).max() < 2e-3


@pytest.mark.parametrize(("depth", "transformed"), [(112, True), (128, False)])
def test_integer_winograd_is_exact_at_the_extremes_or_is_not_used(depth, transformed):
    weights = np.full((3, 3, depth, 64), 127, I8) * np.array([1, -1] * 32, I8)
    conv = replace(convolution(Tensor((1, 30, 30, depth), I8), weights), source_zero=-128)
    names = check(vector_backend(), [conv], None, inputs=[np.full((1, 30, 30, depth), 127, I8)])
    assert ("winograd input" in names) == (transformed and transforms_integers())


@pytest.mark.parametrize(("weight", "paired"), [(107, True), (108, False)])
def test_int16_is_paired_only_while_the_largest_sum_of_two_operands_fits(weight, paired):
    backend = vector_backend()
    if not (backend.target.has_masks and "avx512vnni" in backend.target.features):
        pytest.skip("paired products of int16 need AVX-512 with VNNI")
    backend.target = backend.target._replace(core=Core(spare_adders=True))
    conv = convolution(Tensor((1, 32, 32, 128), I8), np.full((3, 3, 128, 128), weight, I8))
    signs = np.resize([-1, -1, 1, 1], 32)  # Those of the transform's row that grows most.
    image = np.where(np.outer(signs, signs) > 0, 127, -128).astype(I8)[None, :, :, None].repeat(128, -1)
    names = check(backend, [replace(conv, source_zero=-128)], None, inputs=[image])
    assert "winograd input" in names and ("paired product" in names) == paired


@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.parametrize("dtype", [I8, U8])
def test_a_wide_product_of_weights_with_a_zero_point_sums_its_rows_apart(dtype, taps):
    rng, backend = np.random.default_rng(0), CpuBackend(Tuning())
    if not byte_dot(backend.target):
        pytest.skip("only a dot product of bytes needs offsets")
    weights, bias = (
        rng.integers(-99, 157, (taps, taps, 51, 91), I16),
        constant(rng.integers(-99, 99, 91, I32)),
    )
    conv = convolution(Tensor((2, 9, 11, 51), dtype), weights, 2, finish=lambda total: total + bias)
    sums_in_place = backend.target.multiplies_by_lane and "i8mm" not in backend.target.features
    assert ("row terms" in check(backend, [replace(conv, source_zero=37)], rng)) != sums_in_place


@pytest.mark.parametrize("zero_point", [-128, 5])
@pytest.mark.parametrize("rule", ["twice", "once"])
def test_requantising_is_exact_for_every_sum(rule, zero_point):
    rng = np.random.default_rng(0)
    factors = np.array([0.5, 0.25, 2**-9, *rng.uniform(0.002, 0.05, 61)])
    sums = Tensor((140_000, 64), I32)
    if rule == "twice":
        value = requantize(load(sums), Multiplier.of(factors * 0.99), zero_point, (-128, 127), I8)
    else:
        value = requantize_once(load(sums), factors, zero_point, (-128, 127), I8)
    every = np.broadcast_to(
        np.arange(-10_000 - 60_000 * (zero_point > 0), 130_000, dtype=I32)[:140_000, None], sums.shape
    )
    assert check(CpuBackend(Tuning()), [assign(Tensor(sums.shape, I8), value)], None, inputs=[every.copy()])
