"""Products on Intel's matrix unit: on the real one if there is one, and on a model of it in plain vectors."""

import numpy as np
import pytest

from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.codegen.dots import has_vnni
from neurun.backend.cpu.codegen.gemm import amx
from neurun.config import Tuning
from neurun.formulas.fixed_point import Multiplier, requantize
from neurun.ir.expr import constant
from neurun.ir.tensor import I8, I32, U8, Tensor
from tests.support.models import random_array
from tests.support.primitives import check, convolution, graph_of

LAYERS = [  # Height, width, taps, stride, and the channels in and out.
    (1, 128, 1, 1, 384, 128),
    (1, 33, 1, 1, 256, 80),
    (1, 17, 1, 1, 512, 91),
    (1, 197, 1, 1, 144, 24),
    (7, 7, 3, 1, 128, 112),
    (27, 27, 3, 2, 32, 64),
    (9, 41, 3, 1, 64, 48),
]


class ModelledUnit(amx.MatrixUnit):
    """What Intel's manual says of each instruction, with the registers in memory."""

    def __init__(self, f, height, depth):
        super().__init__(f, height, depth)
        self.registers = [f.local(U8, 16 * 64) for _ in self.shapes]

    def rows(self, register):
        return ((row, self.registers[register].at(row * 64)) for row in self.f.loop(self.shapes[register][0]))

    def clear(self, register):
        for _, place in self.rows(register):
            place.store(self.f.constant(0, U8, 64))

    def load(self, register, start, stride):
        for row, place in self.rows(register):
            place.store(start.of(U8).at(row * stride).load(64, self.shapes[register][1]))

    def store(self, register, start, stride):
        for row, place in self.rows(register):
            start.of(U8).at(row * stride).store(place.load(64))

    def multiply(self, sums, source, weights, signed):
        for row, place in self.rows(sums):
            for step, line in self.rows(weights):
                four = self.registers[source].at(row * 64 + step * 4).of(I8 if signed else U8).load(4)
                products = four.spread(64).cast(I32) * line.of(I8).load(64).cast(I32)
                total = sum(products.pick(range(n, 64, 4)) for n in range(4))
                place.of(I32).store(place.of(I32).load(16) + total)

    configure = release = lambda self: None


def layer(rng, dtype, height, width, taps, stride, depth, channels):
    def finish(total):
        biased = total + constant(rng.integers(-5000, 5000, channels, I32))
        return requantize(biased, Multiplier.of(rng.uniform(2e-4, 5e-4, channels)), 3, (-128, 127), I8)

    weights = random_array(rng, (taps, taps, depth, channels), I8)
    return convolution(Tensor((1, height, width, depth), dtype), weights, stride, finish=finish)


@pytest.fixture
def backend():
    backend = CpuBackend(Tuning(threads=2))
    if not (backend.target.has_masks and has_vnni(backend.target)):
        pytest.skip("the code around the matrix unit needs AVX-512 with VNNI")
    return backend


@pytest.mark.parametrize("dtype", [I8, U8])
@pytest.mark.parametrize("shape", LAYERS)
def test_products_are_exact(backend, monkeypatch, shape, dtype):
    if "amx-int8" not in backend.target.features:
        backend.target = backend.target._replace(features=backend.target.features | {"amx-int8"})
        monkeypatch.setattr(amx, "MatrixUnit", ModelledUnit)
    rng = np.random.default_rng(0)
    assert "AMX product" in check(backend, [layer(rng, dtype, *shape)], rng)


def test_the_real_instructions_assemble(backend):
    backend.target = backend.target._replace(features=backend.target.features | {"amx-int8"})
    segment = backend.compile(graph_of([layer(np.random.default_rng(0), U8, *LAYERS[0])]))
    assert bytes.fromhex("c4e27849c0") in segment.image.code  # TILERELEASE
