"""Where a session's operators ran, as text for `--plan`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from nnpackage_run.terminal import counted, table

if TYPE_CHECKING:
    from nnpackage_run.sessions import AnySession


def operator_list(indices: Sequence[int], kinds: Mapping[int, str], most: int = 4) -> str:
    named = [f"@{index} {kinds[index]}" for index in indices[:most]]
    return ", ".join(named) + (f" and {len(indices) - most} more" if len(indices) > most else "")


def operator_kinds(session: AnySession) -> dict[int, str]:
    return {placed.index: placed.op for placed in session.placement}


def plan_lines(session: AnySession) -> Iterator[str]:
    rows = []
    for placed in session.placement:
        remarks = [placed.reason, placed.origin, "" if placed.ran else "needs no kernel"]
        rows.append((placed.index, placed.op, placed.backend, "; ".join(filter(None, remarks))))
    yield from table(("index", "operator", "backend", "why"), rows)
    kinds = operator_kinds(session)
    for number, segment in enumerate(session.segments):
        yield ""
        work = f"{counted(len(segment.operators), 'operator')} in {counted(len(segment.kernels), 'kernel')}"
        yield f"segment {number} on {segment.backend}: {work}"
        for kernel in segment.kernels:
            yield f"  {kernel.name}: {operator_list(kernel.operators, kinds)}".rstrip(": ")
    if session.transfers:
        yield ""
        yield from table(("transferred tensor", "bytes", "from", "to"), session.transfers)
