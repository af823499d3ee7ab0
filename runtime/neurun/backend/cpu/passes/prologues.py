"""A map that only feeds a product, as a gate or a norm does, joins the kernel that copies its rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from neurun.backend.cpu.codegen.kernel import CpuKernel
from neurun.backend.cpu.codegen.reductions import ReductionKernel
from neurun.compiler.primitives.fusion import pull
from neurun.compiler.primitives.program import Program, with_provenance
from neurun.compiler.primitives.reindex import NotAffineError
from neurun.ir.primitives import Contraction, Map
from neurun.ir.tensor import Tensor


def single_use_inputs(program: Program) -> set[Tensor]:
    """The tensors that are made once, and then read only as one contraction's source."""
    return {
        tensor
        for each in program.primitives()
        if isinstance(each, Contraction) and program.producer(tensor := each.source.tensor) is not None
        if len(program.readers[tensor]) == sum(view.tensor is tensor for view in each.reads()) == 1
    }


def _joined(producer: CpuKernel, user: CpuKernel, sources: set[Tensor]) -> CpuKernel | None:
    first, second = producer.primitive, user.primitive
    if (
        user.traits.feeds_gemm
        and isinstance(first, Map)
        and len(first.stores) == 1
        and producer.written <= sources
    ):
        with suppress(NotAffineError):
            if both := pull(first, second):
                joined = with_provenance(with_provenance(replace(second, **both.fields), first), second)
                return ReductionKernel(joined, user.target)
    return None


def with_prologues(kernels: Iterable[CpuKernel], sources: set[Tensor]) -> Iterator[CpuKernel]:
    held: CpuKernel | None = None
    for kernel in kernels:
        joined = held and _joined(held, kernel, sources)
        if held and not joined:
            yield held
        held = joined or kernel
    if held:
        yield held
