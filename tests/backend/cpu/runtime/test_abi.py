"""The native interface, as a program with no Python would use it, and on a 32-bit target."""

import ctypes

import numpy as np
import pytest

from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.runtime import abi
from neurun.backend.cpu.runtime.pool import address_of, executable, pages
from neurun.config import Tuning
from neurun.ir.expr import load
from neurun.ir.primitives import assign
from neurun.ir.tensor import F32, Tensor
from neurun.ir.view import View
from neurun.plan.backend import LARGE_ARRAY
from tests.support.primitives import graph_of


@pytest.mark.parametrize("size", [5, LARGE_ARRAY])
def test_two_contexts_run_in_the_callers_memory_with_no_pool(size):
    weights, source = np.arange(size, dtype=F32), Tensor((size,), F32)
    value = load(View.of(source).along(0, slice(None, None, -1))) + load(Tensor.constant(weights))
    image = CpuBackend(Tuning(threads=2)).compile(graph_of([assign(Tensor((size,), F32), value)])).image
    code, kernels, blob = executable(image.driver[0]), executable(image.code), image.weights.blob()
    model = abi.MODEL.new(version=abi.VERSION + 1, code=kernels, weights=blob, **image.model_fields())
    system = abi.SYSTEM.new(memmove=address_of(ctypes.memmove))

    def call(name, *arguments):
        function = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * len(arguments))
        addresses = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
        return function(code.ctypes.data + image.driver[1][name])(*addresses)

    contexts = [pages(image.context_bytes(1)) for _ in range(2)]
    assert call("initialize", contexts[0], model, system, 0, 0, 2) == abi.Status.WRONG_VERSION
    model["version"] = abi.VERSION
    first, second, result = weights * 2, weights * 3, np.empty(size, F32)
    for context, ports in zip(contexts, [(first, result), (second, second)], strict=True):
        context[:] = 0xA5
        assert call("initialize", context, model, system, 0, 0, 2) == abi.Status.DONE
        for number, array in enumerate(ports):
            call("bind", context, array, number)
    for _ in range(2):
        expected = [first[::-1] + weights, second[::-1] + weights]
        assert [call("run", context) for context in contexts] == [abi.Status.DONE] * 2
        np.testing.assert_array_equal([result, second], expected)
