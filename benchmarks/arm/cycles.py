"""Modelled cycles of one run on one thread of an Arm core, beside LiteRT's."""

import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

from xxhash import xxh3_64_hexdigest

import neurun
from benchmarks.arm import guest, machine
from benchmarks.arm.emulation import Emulator, emulated
from benchmarks.arm.pricing import PricedBlock, priced
from benchmarks.cases import Case
from benchmarks.tables import mean_ratio, print_head, print_row, times
from neurun.backend.cpu.runtime.segment import CpuSegment


class Tally(NamedTuple):
    cycles: float
    instructions: int


def _tally(blocks: Sequence[PricedBlock]) -> Tally:
    return Tally(sum(block.cycles for block in blocks), sum(block.instructions for block in blocks))


class Bench(NamedTuple):
    core: str
    emulator: Emulator
    log: IO[str]

    def blocks(self) -> list[PricedBlock]:
        """Those that have run since it was last asked."""
        return priced(self.log.read(), machine.CORES[self.core].pipes)


def _litert_tally(case: Case, bench: Bench) -> Tally | None:
    """None if it cannot run the model. The machine's LiteRT never changes, so the figure is kept."""
    kept = machine.LAB / "litert" / f"{xxh3_64_hexdigest(case.path.read_bytes())}-{bench.core}.json"
    if not kept.exists():
        if not bench.emulator.call(guest.run_litert, str(case.path), case.inputs):
            return None
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(json.dumps(_tally(bench.blocks())))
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


def _our_tally(case: Case, bench: Bench, hot: int | None) -> tuple[Tally, str, list[str]]:
    """With what is wrong with the outputs, and the operators that ran here and so were not counted."""
    earlier = set(bench.emulator.runners)
    with neurun.Session(case.path, threads=1, settings={"NEURUN_CACHE": 0}) as session:
        outputs, blocks = session.run(case.inputs), bench.blocks()
        if hot is not None:
            _print_profile(blocks, [runner.segment for runner in set(bench.emulator.runners) - earlier], hot)
        uncounted = sorted({each.op for each in session.placement if each.backend == "reference"})
        return _tally(blocks), case.mismatch(outputs, session.settings.tuning.reduced_precision), uncounted


def compare_cycles(cases: Sequence[Case], core: str, hot: int | None) -> bool:
    """Prints one table, and says whether we ran every model correctly."""
    machine.build()
    print_head(
        f"Millions of modelled cycles, and of instructions, on one {core}.",
        *("Model", "Cycles: ours", "LiteRT", "Gain", "Instructions: ours", "LiteRT", "Gain", "Notes"),
    )
    gains, correct = [], True
    with tempfile.NamedTemporaryFile("r") as log, emulated(core, Path(log.name)) as emulator:
        bench = Bench(core, emulator, log)
        for case in cases:
            tally, problem, uncounted = _our_tally(case, bench, hot)
            correct &= not problem
            if problem or uncounted:
                print_row(case.name, *[None] * 6, problem or f"on reference: {', '.join(uncounted)}")
                continue
            pairs = list(zip(tally, _litert_tally(case, bench) or (None, None), strict=True))
            gains.append([theirs / ours if theirs else None for ours, theirs in pairs])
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
