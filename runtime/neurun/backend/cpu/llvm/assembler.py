"""Compiles functions to one block of position-independent machine code."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import llvmlite.binding as llvm

from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.linker import Code, link
from neurun.backend.cpu.target import Isa
from neurun.system import MIB, require_room


@cache
def _target_machine(isa: Isa) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # ELF on every system, since only our own linker reads it. Apple's systems reserve x18.
    target = llvm.Target.from_triple(f"{isa.machine}-unknown-linux-gnu")
    features = [*sorted(isa.extras), *(["fast-dpwssd"] if isa.is_x86 else ["reserve-x18"])]
    return target.create_target_machine(
        isa.baseline, ",".join(f"+{name}" for name in features), opt=2, reloc="pic", codemodel="small"
    )


def module_text(functions: Sequence[Function], isa: Isa) -> str:
    # Left to itself, LLVM would halve 512-bit vectors.
    attributes = [f'"{name}-vector-width"="{8 * isa.vector_bytes}"' for name in ("min-legal", "prefer")]
    attributes += ['"tune-cpu"="generic"'] * isa.is_x86
    return "\n".join(
        [
            f'target triple = "{isa.machine}-unknown-linux-gnu"',
            *sorted(set().union(*(function.declarations for function in functions))),
            *map(str, functions),
            f"attributes #0 = {{ nounwind {' '.join(attributes)} }}",
        ]
    )


def assemble(text: str, isa: Isa) -> Code:
    require_room(24 * MIB + 64 * len(text))
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        module.verify()
        return link(_target_machine(isa).emit_object(module))
