"""The K loops of products as LLVM compiles them, and their modelled cycles on 32-bit Arm."""

import re
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from unittest.mock import patch

import llvmlite.binding as llvm

from benchmarks.arm.pricing import cycles_per_round
from benchmarks.cases import Case
from benchmarks.tables import print_head, print_row
from neurun.backend.cpu.codegen import machine_code
from neurun.backend.cpu.llvm.assembler import assemble, target_machine
from neurun.backend.cpu.llvm.linker import LinkedCode
from neurun.backend.cpu.target import Target
from neurun.export import ExportedModel

MULTIPLY_ADD = re.compile(r"\t(v?fma|v?fml|v?mulps|v?pmadd|vpdp|sdot|smmla|v?s?mla)")
# llvm-mca describes neither core. These are the nearest that it does: one with half-width NEON that issues
# in order, and the successor of the other.
PRICED_AS = {"cortex-a7": "cortex-a9", "cortex-a15": "cortex-a57"}
LEAST_MULTIPLY_ADDS = 8  # A loop with fewer is a remainder's.


def _k_loops(text: str, target: Target) -> Iterator[list[str]]:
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


@contextmanager
def watched_k_loops() -> Iterator[list[list[str]]]:
    """Gathers those of all that is compiled meanwhile."""
    loops: list[list[str]] = []

    def watched(text: str, target: Target) -> LinkedCode:
        loops.extend(_k_loops(text, target))
        return assemble(text, target)

    with patch.object(machine_code, "assemble", watched):
        yield loops


def _shares_of_peak(loops: Sequence[list[str]], core: str) -> list[float]:
    """The peak is the time of as many of the same multiply-adds, with nothing else and no waiting."""
    listings, ideals = [], []
    for lines in loops:
        if len(products := [line for line in lines if MULTIPLY_ADD.match(line)]) >= LEAST_MULTIPLY_ADDS:
            listings.append("\n".join(lines))
            ideals.append(
                "\n".join(
                    re.sub(r"q\d+.*", f"q{8 + n % 8}, {'d2' if 's16' in line else 'q1'}, d0[0]", line)
                    for n, line in enumerate(products)
                )
            )
    options = "-mtriple=armv7", f"-mcpu={core}", "-mattr=+neon,+d32,+vfp4,+hwdiv-arm"
    actual, ideal = (cycles_per_round(each, *options) for each in (listings, ideals))
    return [least / spent for least, spent in zip(ideal, actual, strict=True)]


def compare_loops(cases: Sequence[Case]) -> bool:
    print_head(
        "The distinct K loops on 32-bit Arm, as shares of the core's peak in llvm-mca's modelled cycles.",
        *("Model", "Target", "Priced as", "Loops", "Least", "Median", "Most"),
    )
    for case in cases:
        for target, core in PRICED_AS.items():
            with watched_k_loops() as loops:
                ExportedModel(case.path, target=target, threads=1)
            shares = _shares_of_peak(loops, core)
            figures = (f"{pick(shares):.0%}" if shares else None for pick in (min, statistics.median, max))
            print_row(case.name, target, core, len(shares), *figures)
    return True
