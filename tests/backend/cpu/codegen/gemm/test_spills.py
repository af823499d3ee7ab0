"""Reads the assembly of products for every named target: a K loop keeps its sums in registers."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.codegen import machine_code
from neurun.backend.cpu.llvm.assembler import assemble, target_machine
from neurun.backend.cpu.named_targets import TARGETS
from neurun.backend.cpu.target import Core
from neurun.config import Tuning
from neurun.formulas.fixed_point import Multiplier, requantize
from neurun.ir.expr import maximum
from neurun.ir.tensor import F32, I8, I16, U8, Tensor
from tests.support.primitives import convolution, graph_of

WITH_VNNI = TARGETS["x86-64-v4"]._replace(features=frozenset({"avx512vnni"}), core=Core(spare_adders=True))
LAYERS = [(14, 1, 384, 96), (7, 1, 320, 160), (8, 3, 96, 64), (1, 1, 1024, 256)]  # Side, taps, and channels.
MULTIPLY_ADD = re.compile(r"\t(v?fma|v?fml|v?mulps|v?pmadd|vpdp|sdot|smmla|v?s?mla)")
VECTOR = re.compile(r"%[xyz]mm\d|\b[qdv]\d")


def k_loops(text, target):
    """The innermost loops that multiply and store no result, each as its lines."""
    machine = target_machine(target)
    machine.set_asm_verbosity(True)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        assembly = machine.emit_assembly(module)
    machine.set_asm_verbosity(False)
    header = r"^(\.LBB\w+):.*\n(?:\s+(?:#|//|@).*\n)*?.*This Inner Loop Header.*\n"
    for match in re.finditer(header + r"((?:(?!\.LBB).*\n)*?).*\t\1\n", assembly, re.MULTILINE):
        lines = match[2].splitlines()
        stores = [line for line in lines if re.search(r"\tv?st|mm\d+, .*\)$", line) and "Spill" not in line]
        if any(map(MULTIPLY_ADD.match, lines)) and not stores:
            yield lines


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
def test_no_k_loop_spills(name, kind, monkeypatch):
    target, loops, rng = TARGETS.get(name, WITH_VNNI), [], np.random.default_rng(0)

    def watched(text, target):
        loops.extend(k_loops(text, target))
        return assemble(text, target)

    monkeypatch.setattr(machine_code, "assemble", watched)
    CpuBackend(Tuning(reduced_precision=kind == "reduced"), target).compile(
        graph_of([layer(rng, kind, *each) for each in LAYERS])
    )
    assert len(loops) >= len(LAYERS)
    for lines in loops:
        spills = [line for line in lines if re.search("Spill|Reload", line) and VECTOR.search(line)]
        assert not spills, "\n".join(lines)
        moves = [line for line in lines if re.match(r"\tmov\tv\d+\.16b, v", line)]
        assert len(moves) <= len(lines) // 8, "\n".join(lines)
