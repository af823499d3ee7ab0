"""Tensors between kernels may be stored flipped or with gaps, and every reader still sees their values."""

import numpy as np
import pytest

from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.passes.storage import flip_signs, spread_pixels
from neurun.backend.cpu.target import AVX512, NEON
from neurun.compiler.primitives.program import Program
from neurun.config import Tuning
from neurun.formulas.fixed_point import Multiplier, requantize, tabulated
from neurun.ir.expr import accumulator, load, lookup, maximum
from neurun.ir.primitives import Contraction, Window, WindowGeometry, assign, store
from neurun.ir.tensor import F32, I8, I16, I32, U8, Tensor
from neurun.ir.view import View
from tests.support.models import random_array
from tests.support.primitives import check, convolution, graph_of

WITH_DOTS = {I8: AVX512._replace(features={"avx512vnni"}), U8: NEON._replace(features={"dotprod"})}


def after(storage_pass, primitives, target):
    graph = graph_of(primitives)
    program = Program(primitives, graph.inputs + graph.outputs)
    storage_pass(program, target)
    return program.primitives()


def quantized_layer(rng, dtype, low):
    limits = np.iinfo(dtype)
    bounds = (limits.min + low, limits.max)
    return convolution(
        Tensor((1, 9, 9, 24), dtype),
        random_array(rng, (1, 1, 24, 80), I8),
        finish=lambda total: requantize(total, Multiplier.of(0.002), limits.min + 100, bounds, dtype),
    )


@pytest.mark.parametrize("low", [0, 100])
@pytest.mark.parametrize("dtype", [I8, U8])
def test_every_kind_of_reader_sees_through_a_flip(dtype, low):
    rng = np.random.default_rng(0)
    first = quantized_layer(rng, dtype, low)
    middle = first.stores[0].view.tensor
    x, other, pooled = load(middle), load(Tensor(middle.shape, I32)), (1, 5, 5, 80)
    values = [
        x,
        maximum(x, 7),
        x.cast(F32),
        x.cast(I16) * 300 - 5,
        3 - x.cast(I32) * 0x7FFFFFF + other,
        (other - x.cast(I32)) * x.cast(I32),
        tabulated(x, random_array(rng, 256, I8)),
        lookup(View(middle, (), ()), other & 255),
    ]
    readers = [
        convolution(middle, random_array(rng, (3, 3, 80, 8), I8)),
        convolution(middle, random_array(rng, (3, 3, 80), I8), 1, True),
        Window(
            pooled,
            store(Tensor(pooled, I32), accumulator(I32)),
            View.of(middle),
            (WindowGeometry(3, 2, 1, 1),) * 2,
            I32,
            "max",
        ),
        *(assign(Tensor(middle.shape, value.dtype), value) for value in values),
    ]
    assert after(flip_signs, [first, *readers], WITH_DOTS[dtype])[0].stores[0].view.dtype != dtype
    check(CpuBackend(Tuning()), [first, *readers], rng)


def test_bytes_that_meet_weights_made_during_the_run_are_not_flipped():
    rng = np.random.default_rng(0)
    first = quantized_layer(rng, I8, 0)
    middle, weights = first.stores[0].view.tensor, View.of(Tensor((1, 80, 5), I8))
    product = Contraction(
        (81, 5),
        store(Tensor((81, 5), I32), accumulator(I32)),
        View.of(middle, (81, 80)),
        (WindowGeometry(),),
        I32,
        weights,
    )
    primitives = [first, convolution(middle, random_array(rng, (1, 1, 80, 8), I8)), product]
    assert after(flip_signs, primitives, WITH_DOTS[I8])[0].stores[0].view.dtype == I8
    check(CpuBackend(Tuning()), primitives, rng)


@pytest.mark.parametrize(("channels", "pitch"), [(20, 20), (72, 80), (96, 96), (120, 144), (256, 272)])
def test_pixels_of_a_window_start_a_line_and_do_not_alias(channels, pitch):
    rng = np.random.default_rng(0)
    chain = [convolution(Tensor((2, 9, 11, 8), F32), random_array(rng, (1, 1, 8, channels), F32))]
    for shape in (3, 3, channels), (1, 1, channels, 8):
        source = chain[-1].stores[0].view.tensor
        chain.append(convolution(source, random_array(rng, shape, F32), 1, len(shape) == 3))
    window = after(spread_pixels, chain, AVX512)[1]
    assert window.source.strides[-2] == window.stores[0].view.strides[-2] == pitch
    check(CpuBackend(Tuning()), chain, rng)
