"""Reads the assembly of products for every named target: a K loop keeps its sums in registers."""

import re

import numpy as np
import pytest

from benchmarks.arm.loops import watched_k_loops
from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.named_targets import TARGETS
from neurun.backend.cpu.target import Core
from neurun.config import Tuning
from neurun.formulas.fixed_point import Multiplier, requantize
from neurun.ir.expr import maximum
from neurun.ir.tensor import F32, I8, I16, U8, Tensor
from tests.support.primitives import convolution, graph_of

WITH_VNNI = TARGETS["x86-64-v4"]._replace(features=frozenset({"avx512vnni"}), core=Core(spare_adders=True))
LAYERS = [(14, 1, 384, 96), (7, 1, 320, 160), (8, 3, 96, 64), (1, 1, 1024, 256)]  # Side, taps, and channels.
VECTOR = re.compile(r"%[xyz]mm\d|\b[qdv]\d")


def layer(rng, kind, side, taps, depth, channels):
    shape = (taps, taps, depth, channels)
    if kind in ("float", "reduced"):
        source, weights = Tensor((1, side, side, depth), F32), rng.normal(size=shape).astype(F32)
        return convolution(source, weights, finish=lambda total: maximum(total + 1, 0))
    weights = rng.integers(-127, 128, shape).astype(I8)
    if kind == "uint8":  # As after a zero point is taken off.
        weights = weights.astype(I16) + 20
    multiplier = Multiplier.of(rng.uniform(0.0005, 0.002, channels))
    source = Tensor((1, side, side, depth), U8 if kind == "uint8" else I8)
    return convolution(
        source, weights, finish=lambda total: requantize(total, multiplier, 3, (-128, 127), I8)
    )


@pytest.mark.parametrize("kind", ["float", "reduced", "int8", "uint8"])
@pytest.mark.parametrize("name", [*TARGETS, "vnni"])
def test_no_k_loop_spills(name, kind):
    target, rng = TARGETS.get(name, WITH_VNNI), np.random.default_rng(0)

    backend = CpuBackend(Tuning(reduced_precision=kind == "reduced"), target)
    with watched_k_loops() as loops:
        backend.compile(graph_of([layer(rng, kind, *each) for each in LAYERS]))
    assert len(loops) >= len(LAYERS)
    for lines in loops:
        spills = [line for line in lines if re.search("Spill|Reload", line) and VECTOR.search(line)]
        assert not spills, "\n".join(lines)
        moves = [line for line in lines if re.match(r"\tmov\tv\d+\.16b, v", line)]
        assert len(moves) <= len(lines) // 8, "\n".join(lines)
