"""Modelled cycles of one run on one thread of an Arm core, beside LiteRT's."""

import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

import neurun
from benchmarks.arm import guest, machine
from benchmarks.arm.emulation import emulated
from benchmarks.arm.pricing import PricedBlock, priced
from benchmarks.cases import Case
from benchmarks.tables import mean_ratio, print_head, print_row, times
from neurun.backend.cpu.runtime.segment import CpuSegment


class Tally(NamedTuple):
    cycles: float
    instructions: int


def _tally(blocks: Sequence[PricedBlock]) -> Tally:
    return Tally(sum(block.cycles for block in blocks), sum(block.instructions for block in blocks))


def litert_tally(case: Case, core: str) -> Tally | None:
    """None for a format that it does not read. The machine's LiteRT never changes, so the figure is kept."""
    if case.path.suffix != ".tflite":
        return None
    kept = machine.LAB / "litert" / f"{xxh3_64_hexdigest(case.path.read_bytes())}-{core}.json"
    if not kept.exists():
        with tempfile.NamedTemporaryFile("r") as log, emulated(core, Path(log.name)) as emulator:
            emulator.call(guest.run_litert, str(case.path), case.inputs)
            tally = _tally(priced(log.read(), machine.CORES[core].pipes))
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(json.dumps(tally))
    return Tally(*json.loads(kept.read_text()))


def _kernel_name(block: PricedBlock, segments: Sequence[CpuSegment]) -> str:
    """Of the first kernel that holds such a block."""
    for segment in segments:
        if (place := segment.image.code.find(block.code)) >= 0:
            calls = segment.image.tables.calls
            earlier = calls[calls["function"] <= place]
            return segment.kernels[earlier["kernel"][earlier["function"].argmax()]].name
    return "the driver and Python"


def _print_profile(blocks: Sequence[PricedBlock], segments: Sequence[CpuSegment], hot: int) -> None:
    names, shares = [_kernel_name(block, segments) for block in blocks], Counter[str]()
    for name, block in zip(names, blocks, strict=True):
        shares[name] += round(block.cycles)
    print("; ".join(f"{name} {cycles / 1e6:.2f}" for name, cycles in shares.most_common()))
    for name, block in zip(names[:hot], blocks, strict=False):
        share, each = block.cycles / shares.total(), block.cycles / block.runs
        print(f"--- {name}: {share:.1%} of the cycles, {block.runs} times {each:.1f}\n{block.listing}")


def compare_cycles(cases: Sequence[Case], core: str, hot: int | None) -> bool:
    """Prints one table, and says whether we ran every model correctly."""
    machine.build()
    print_head(
        f"Millions of modelled cycles, and of instructions, on one {core}.",
        *("Model", "Cycles: ours", "LiteRT", "Gain", "Instructions: ours", "LiteRT", "Gain", "Notes"),
    )
    gains, correct = [], True
    for case in cases:
        with (
            tempfile.NamedTemporaryFile("r") as log,
            emulated(core, Path(log.name)) as emulator,
            neurun.Session(case.path, threads=1, settings={"NEURUN_CACHE": 0}) as session,
        ):
            outputs = session.run(case.inputs)
            blocks = priced(log.read(), machine.CORES[core].pipes)
            if hot is not None:
                _print_profile(blocks, [runner.segment for runner in emulator.runners], hot)
            uncounted = sorted({each.op for each in session.placement if each.backend == "reference"})
            is_reduced = session.settings.tuning.reduced_precision
        problem = case.mismatch(outputs, is_reduced)
        correct &= not problem
        if note := problem or (uncounted and f"on reference, which is not counted: {', '.join(uncounted)}"):
            print_row(case.name, *[None] * 6, note)
            continue
        pairs = list(zip(_tally(blocks), litert_tally(case, core) or (None, None), strict=True))
        gains.append([theirs and theirs / ours for ours, theirs in pairs])
        cells = [
            cell
            for (ours, theirs), gain in zip(pairs, gains[-1], strict=True)
            for cell in (_millions(ours), theirs and _millions(theirs), times(gain))
        ]
        print_row(case.name, *cells, "")
    means = (cell for column in zip(*gains, strict=True) for cell in ("", "", mean_ratio(column)))
    print_row("**Geometric mean**", *means, "")
    return correct


def _millions(count: float) -> str:
    return f"{count / 1e6:.0f}" if count >= 1e8 else f"{count / 1e6:#.3g}"
