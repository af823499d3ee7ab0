"""Kernels run with a forbidden page against each buffer, so that one byte too far kills the child process."""

import ctypes
import mmap
import os
import signal

import numpy as np
import pytest

from neurun.backend.cpu import CpuBackend, compiler
from neurun.backend.cpu import assembly as layout
from neurun.backend.cpu.host import host_targets
from neurun.backend.cpu.runtime.pool import pages
from neurun.compiler.memory import Arena
from neurun.config import Tuning
from neurun.ir.expr import load, lookup
from neurun.ir.primitives import assign
from neurun.ir.tensor import F32, I32, Tensor
from neurun.ir.view import View
from neurun.plan.backend import Control
from neurun.plan.weights import PackedWeights
from tests.backend.cpu.chains import random_chain
from tests.support.attention import Spelling
from tests.support.models import random_array
from tests.support.primitives import GENERATORS, graph_of, random_attention

PAGE = mmap.PAGESIZE


def fenced(tensors, at_end):
    """Offsets that put each tensor against a page of its own, those pages, and the size of the whole."""
    offsets, fences = {}, [0]
    for tensor in dict.fromkeys(tensors):
        room = -(-tensor.nbytes // PAGE) * PAGE
        offsets[tensor] = fences[-1] + PAGE + at_end * (room - tensor.nbytes)
        fences.append(fences[-1] + PAGE + room)
    return offsets, fences, fences[-1] + PAGE


def forbid(block, fences):
    for offset in fences:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + offset), PAGE, 0) == 0


def exit_signal(primitives, isa, at_end, monkeypatch, fill=None):
    """Runs the primitives in a child process, and gives the signal that killed it, or 0."""
    fences = {}

    def plan_arena(graph, steps, *_):
        tensors = [each for tensors in [graph.inputs, *steps] for each in tensors if each.data is None]
        offsets, fences["arena"], size = fenced(tensors, at_end)
        return Arena(offsets, size)

    def pack_weights(kernels):
        kernels = list(kernels)
        tensors = [each for kernel in kernels for each, _ in kernel.arguments if each.data is not None]
        offsets, fences["weights"], size = fenced(tensors, at_end)
        block = pages(size)
        for tensor, offset in offsets.items():
            block[offset : offset + tensor.nbytes] = tensor.value.reshape(-1).view(np.uint8)
        return kernels, PackedWeights([block], np.array([[0, 0, 0, size]]), size), offsets

    monkeypatch.setattr(layout, "plan_arena", plan_arena)
    monkeypatch.setattr(compiler, "pack_weights", pack_weights)
    segment = CpuBackend(Tuning(isa, threads=3 if at_end else 1)).compile(graph_of(primitives))
    runner, rng = segment.load(Control()), np.random.default_rng(0)
    for array in runner.inputs:
        array[...] = random_array(rng, array.shape, array.dtype) if fill is None else fill
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGSEGV, signal.SIG_DFL)
            forbid(runner._memory, fences["arena"])
            forbid(segment.image.weights.blocks[0], fences["weights"])
            runner.run()
            os._exit(0)
        finally:
            os.abort()
    return -os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("generate", [*GENERATORS, random_chain, random_attention])
@pytest.mark.parametrize("isa", [target.isa for target in host_targets()])
def test_no_kernel_passes_its_buffers(isa, generate, monkeypatch):
    for seed in range(1000, 1016 if generate in GENERATORS else 1004):
        primitives = generate(np.random.default_rng(seed))
        assert exit_signal(primitives, isa, bool(seed % 4), monkeypatch) == 0, f"seed {seed}"


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("at_end", [False, True])
def test_long_attention_stays_within_its_buffers(at_end, monkeypatch):
    """Its last tile moves back, its last block is short, and its products may be paired."""
    spelling = Spelling(heads=1, queries=508, keys=171, depth=62, channels=66, mask="none")
    model = spelling.model(spelling.arrays(np.random.default_rng(0), np.ones((1, 1), bool)), None)
    backend = CpuBackend(Tuning())
    assert exit_signal(backend.primitives(model.graphs[0]), backend.target.isa, at_end, monkeypatch) == 0


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize(("index", "at_end"), [(3, True), (-1, False)])
def test_the_guards_catch_one_element_too_far(index, at_end, monkeypatch):
    table = View(Tensor.constant(np.float32([1, 2, 3])), (), ())
    unchecked = assign(Tensor((1,), F32), lookup(table, load(Tensor((1,), I32))))
    assert exit_signal([unchecked], "", at_end, monkeypatch, fill=index) == signal.SIGSEGV
