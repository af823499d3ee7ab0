"""Compiles functions to one block of position-independent machine code."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Sequence

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.linker import LinkedCode, link
from neurun.backend.cpu.llvm.templates import BLANK, with_symbols
from neurun.backend.cpu.target import Target
from neurun.system import MIB, require_room

# A processor without `prefetchw` takes it for a no-op. Apple and Android reserve x18.
_TUNING_FEATURES = {"x86_64": ["fast-dpwssd", "prfchw"], "aarch64": ["reserve-x18"]}
_idle_machines: dict[Target, list[llvm.TargetMachine]] = defaultdict(list)


def target_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = [*sorted(target.features), *_TUNING_FEATURES.get(target.architecture, ())]
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, ",".join(f"+{name}" for name in features), opt=2, reloc="pic", codemodel="small"
    )


def module_text(functions: Sequence[Function], target: Target) -> str:
    # Left to itself, LLVM would halve 512-bit vectors.
    attributes = [f'"{name}-vector-width"="{8 * target.vector_bytes}"' for name in ("min-legal", "prefer")]
    attributes.append(f'"tune-cpu"="{target.schedule}"')
    return "\n".join(
        [
            f'target triple = "{target.triple}"',
            *sorted(set().union(*(function.declarations for function in functions))),
            *with_symbols(map(str, functions)),
            f"attributes #0 = {{ nounwind {' '.join(attributes)} }}",
        ]
    )


def assemble(text: str, target: Target) -> LinkedCode:
    """Code that refers to nothing outside itself, but for its blanks."""
    code = assemble_part(text, target)
    for use in code.unresolved:
        if not use.symbol.startswith(BLANK):
            raise RuntimeError(f"generated code calls {use.symbol}, which nothing defines")
    return code


def assemble_part(text: str, target: Target) -> LinkedCode:
    """Several threads may be here at once: each has a context and a machine to itself, as LLVM asks."""
    require_room(24 * MIB + 64 * len(text))
    try:
        machine = _idle_machines[target].pop()
    except IndexError:
        machine = target_machine(target)
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        module.verify()
        elf = _emit_object(machine, module)
    _idle_machines[target].append(machine)
    return link(elf)


def _emit_object(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """As `machine.emit_object`, but outside the one lock that llvmlite puts around every call."""
    emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    with ffi.OutputString() as error:
        if not (buffer := getattr(emit, "_cfn", emit)(machine, module, True, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
