"""Prices counted blocks of instructions with llvm-mca, each as the body of a loop."""

import re
import subprocess
from collections import Counter
from typing import NamedTuple

COVERED = 0.999  # The share of the instructions that is priced.
ROUNDS = 20


class PricedBlock(NamedTuple):
    cycles: float  # In all its runs; so too the instructions.
    instructions: int
    runs: int
    listing: str
    code: bytes


def _output(text: str, *command: str) -> str:
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def _most_run(log: str) -> dict[bytes, int]:
    counts: Counter[bytes] = Counter()
    for runs, code in map(str.split, log.splitlines()):
        counts[bytes.fromhex(code)] += int(runs)
    left, chosen = COVERED * sum(len(block) * runs for block, runs in counts.items()), {}
    for block in sorted(counts, key=lambda block: -len(block) * counts[block]):
        if left > 0:
            chosen[block] = counts[block]
            left -= len(block) * counts[block]
    return chosen


def cycles_per_round(listings: list[str], *options: str) -> list[float]:
    if not listings:
        return []
    report = _output(
        "".join(f"# LLVM-MCA-BEGIN\n{listing}\n# LLVM-MCA-END\n" for listing in listings),
        *("llvm-mca-19", *options, f"-iterations={ROUNDS}"),
        *("--all-views=0", "--summary-view", "-skip-unsupported-instructions=lack-sched"),
    )
    return [int(total) / ROUNDS for total in re.findall(r"Total Cycles:\s+(\d+)", report)]


def priced(log: str, pipes: str) -> list[PricedBlock]:
    """The dearest first."""
    runs = _most_run(log)
    text = " ".join(f"{byte:#04x}" for code in runs for byte in code)
    assembly = _output(text, "llvm-mc-19", "--disassemble", "-triple=aarch64", f"-mcpu={pipes}")
    # llvm-mca would charge 100 cycles for a call.
    lines = [re.sub(r"^\s*(bl|blr|ret)\b.*", "\tnop", line) for line in assembly.splitlines()[1:]]
    if 4 * len(lines) != sum(map(len, runs)):
        raise RuntimeError(f"an instruction ran that {pipes} lacks")
    remaining = iter(lines)
    listings = ["\n".join(next(remaining) for _ in code[::4]) for code in runs]
    totals = cycles_per_round(listings, "-mtriple=aarch64", f"-mcpu={pipes}")
    blocks = (
        PricedBlock(count * total, count * len(code) // 4, count, listing, code)
        for (code, count), total, listing in zip(runs.items(), totals, listings, strict=True)
    )
    return sorted(blocks, reverse=True)
