"""Runs primitives on the OpenCL device, and checks them against the interpreter."""

import os
import pickle

import pytest

from neurun.backend.opencl.backend import OpenclBackend
from neurun.backend.opencl.codegen import launches
from neurun.backend.opencl.codegen.gemm import kernel as gemm
from neurun.backend.opencl.codegen.gemm.tiling import Tiling
from neurun.config import Tuning
from neurun.errors import ConfigError
from neurun.ir.graph import Graph
from neurun.plan.backend import Control
from tests.support.interpreter import interpret
from tests.support.models import assert_same, random_array


def opencl_backend(**changes):
    """Skips the test if there is no device, except in CI. `changes` replace fields of its target."""
    try:
        backend = OpenclBackend(Tuning())
    except ConfigError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    backend.target = backend.target._replace(**changes)
    return backend


def edges(primitives):
    """A graph whose inputs are the tensors read before any write, and whose outputs are all written."""
    inputs, outputs = {}, {}
    for primitive in primitives:
        read = (view.tensor for view in primitive.reads())
        inputs |= dict.fromkeys(each for each in read if each.data is None and each not in outputs)
        outputs |= dict.fromkeys(view.tensor for view in primitive.writes())
    return Graph(list(inputs), list(outputs), [])


def loaded(backend, primitives, values, rng, control=None):
    """The segment and a runner of its pickled copy. Inputs that `values` lacks are drawn and added."""
    graph = edges(primitives)
    segment = pickle.loads(pickle.dumps(backend.compile_primitives(graph, primitives)))
    runner = segment.load(control or Control())
    for tensor, array in zip(graph.inputs, runner.inputs, strict=True):
        array[...] = values.setdefault(tensor, random_array(rng, tensor.shape, tensor.dtype))
    return segment, runner


def check(backend, primitives, rng, values=None, tolerance=2e-6):
    """Gives the names of the kernels that ran. `values` ends up with every tensor's."""
    values = {} if values is None else values
    segment, runner = loaded(backend, primitives, values, rng)
    runner.run()
    interpret(primitives, values)
    assert_same(runner.outputs, [values[tensor] for tensor in edges(primitives).outputs], tolerance)
    return [kernel.name for kernel in segment.kernels]


def force_tiling(monkeypatch, tiling):
    monkeypatch.setattr(gemm, "choose_tiling", lambda problem, target: (tiling, 1.0))


# The instructions' fragment layouts, from the PTX manual, with local memory in place of the warp's wiring.
EMULATED_TENSOR_CORES = """
uint pack_halves(float low, float high) { return to_half(low) | (uint)to_half(high) << 16; }
float times(uint a, uint b, int halves) {
  if (!halves) return as_float(a & 0xFFFFE000u) * as_float(b & 0xFFFFE000u);
  return from_half(a) * from_half(b) + from_half(a >> 16) * from_half(b >> 16);
}
float4 mma(local uint8* all, uint4 a, uint2 b, float4 c, int halves) {
  int id = get_local_id(0), row = id & ~3, column = (id & ~31) + id % 4 * 8;
  all[id] = (uint8)(a, b, 0, 0);
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int t = 0; t < 4; ++t) {
    uint8 r = all[row + t], p = all[column + t], q = all[column + 4 + t];
    c += (float4)(times(r.s0, p.s4, halves) + times(r.s2, p.s5, halves),
                  times(r.s0, q.s4, halves) + times(r.s2, q.s5, halves),
                  times(r.s1, p.s4, halves) + times(r.s3, p.s5, halves),
                  times(r.s1, q.s4, halves) + times(r.s3, q.s5, halves));
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  return c;
}
int4 byte_mma(local uint8* all, uint2 a, uint b, int4 c, int is_signed) {
  int id = get_local_id(0), row = id & ~3, column = (id & ~31) + id % 4 * 8;
  all[id] = (uint8)(a, b, 0, 0, 0, 0, 0);
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int k = 0; k < 16; ++k) {
    int t = k / 4, shift = k % 4 * 8;
    int2 r = convert_int2(all[row + t].s01 >> shift & 255u);
    if (is_signed) r = (r ^ 128) - 128;
    c += r.xxyy * (int2)((char)(all[column + t].s2 >> shift), (char)(all[column + 4 + t].s2 >> shift)).xyxy;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  return c;
}
#define mma_char(a, b, c) byte_mma((local uint8*)scratch, a, b, c, 1)
#define mma_uchar(a, b, c) byte_mma((local uint8*)scratch, a, b, c, 0)
#define mma_tf32(a, b, c) mma((local uint8*)scratch, a, b, c, 0)
#define mma_f16(a, b, c) mma((local uint8*)scratch, a, b, c, 1)
"""


def tensor_core_backend(monkeypatch, **changes):
    backend = opencl_backend(tensor_cores=True, group=128, **changes)
    if not backend.target.ptx:
        monkeypatch.setattr(launches, "TENSOR_PRELUDE", EMULATED_TENSOR_CORES)
    force_tiling(monkeypatch, Tiling(2, 2, 2, 1, slices=2, splits=1, unroll=1))
    return backend
