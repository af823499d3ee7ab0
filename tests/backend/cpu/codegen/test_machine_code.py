"""Kernels that share a template, and the threads that compile them."""

import threading

import numpy as np
import pytest

from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.codegen import machine_code
from neurun.backend.cpu.codegen.maps import MapKernel
from neurun.backend.cpu.host import host_targets
from neurun.backend.cpu.llvm import assembler
from neurun.backend.cpu.target import AVX2, NEON, NEON32, Core
from neurun.config import Tuning
from neurun.ir import expr as e
from neurun.ir.primitives import Reduction, assign, store
from neurun.ir.tensor import F32, Tensor
from neurun.ir.view import View
from tests.support.primitives import check, convolution, graph_of

DEPTHS = range(136, 296, 32)
X86_ISAS = [target.isa for target in host_targets() if target.is_x86]


@pytest.fixture
def compiled(monkeypatch):
    """How many functions each module holds."""
    counts = []

    def counting(text, target):
        counts.append(text.count("define "))
        return assembler.assemble(text, target)

    monkeypatch.setattr(machine_code, "assemble", counting)
    return counts


def products(rng):
    """Their hard-swish takes constants from a pool, which the copies must still find."""

    def finish(total):
        return total * e.minimum(e.maximum(total + 3, 0), 6)

    weights = [(rng.normal(size=(1, 1, depth, 64)) / 16).astype(F32) for depth in DEPTHS]
    return [convolution(Tensor((1, 3, 4, each.shape[2]), F32), each, finish=finish) for each in weights]


def means(rng):
    """Each has its own scalar float."""
    rows = [View.of(Tensor((7, 8 * depth), F32)) for depth in DEPTHS]
    values = [e.load(each).reduce("add") * (1 / each.shape[1]) for each in rows]
    return [
        Reduction(each.shape, store(View.of(Tensor((7, 1), F32)).broadcast_to(each.shape), value), (1,))
        for each, value in zip(rows, values, strict=True)
    ]


@pytest.mark.parametrize("make", [products, means])
@pytest.mark.parametrize("isa", X86_ISAS)
def test_kernels_that_differ_in_their_sizes_are_compiled_once(isa, make, compiled):
    rng = np.random.default_rng(0)
    names = check(CpuBackend(Tuning(isa, threads=1)), make(rng), rng)
    assert len(names) >= len(DEPTHS)
    assert 0 < sum(compiled) <= len(names) // 2


@pytest.mark.skipif("avx512" not in X86_ISAS, reason="the costs that choose pairs are those of AVX-512")
def test_the_layers_of_a_dense_block_share_their_templates(compiled):
    rng = np.random.default_rng(0)
    layers = [
        convolution(Tensor((1, 14, 14, depth), F32), rng.normal(0, 0.05, (1, 1, depth, 128)).astype(F32))
        for depth in range(544, 768, 32)
    ]
    target = host_targets()[0]._replace(core=Core(spare_adders=True))
    names = check(CpuBackend(Tuning(threads=1), target), layers, rng, tolerance=1e-4)
    assert names.count("paired product") == len(layers)
    assert 0 < sum(compiled) <= len(names) // 2


def test_the_code_is_the_same_on_any_number_of_cores(monkeypatch):
    monkeypatch.setattr(machine_code, "LINES_AT_ONCE", 1)
    images = set()
    for cores in (1, 8):
        rng = np.random.default_rng(0)
        layers = [
            convolution(Tensor((1, 1, rows, 8), F32), rng.normal(size=(1, 1, 8, 16)).astype(F32))
            for rows in range(1, 9)
        ]
        monkeypatch.setattr(machine_code, "usable_cores", lambda cores=cores: cores)
        images.add(CpuBackend(Tuning(threads=1)).compile(graph_of(layers)).image.code)
    assert len(images) == 1


def test_code_is_generated_outside_the_lock_of_llvmlite():
    """It rests on a private name there, without which compiles would silently take turns."""
    ffi, target, held = assembler.ffi, host_targets()[0], []
    text = f'target triple = "{target.triple}"\ndefine void @f() {{ ret void }}'
    machine, module = assembler.target_machine(target), assembler.llvm.parse_assembly(text)
    callbacks = lambda: held.append(threading.get_ident()), lambda: None
    ffi.register_lock_callback(*callbacks)
    try:
        locked = machine.emit_object(module), held.count(threading.get_ident())
        held.clear()
        unlocked = assembler._emit_object(machine, module), held.count(threading.get_ident())
    finally:
        ffi.unregister_lock_callback(*callbacks)
    assert unlocked == (locked[0], locked[1] - 1)


@pytest.mark.parametrize("target", [AVX2, NEON, NEON32], ids=lambda target: target.architecture)
def test_kernels_that_come_out_alike_share_their_code(target):
    """A copy of Arm code would lose its constants."""
    source, result = (View.of(Tensor((64,), F32)) for _ in range(2))
    first, second = (MapKernel(assign(result, e.load(source) * np.pi), target) for _ in range(2))
    second.key = "another"
    with machine_code.MachineCode(target) as code:
        code.add(first)
        code.add(second)
        code.submit()
        _, entries = code.finish(None)
    assert entries[first.key] == entries[second.key]
