"""Tasks that move a run's inputs and outputs between the host's memory and the arena, a piece at a time."""

from __future__ import annotations

from neurun.backend.opencl.codegen.kernel import TileTask
from neurun.backend.opencl.costs import TRANSFER_BYTE
from neurun.backend.opencl.target import LINE_BYTES, PIECE_BYTES, OpenclTarget
from neurun.ir.view import ceil_div
from neurun.records import KernelInfo

SLOTS = 12  # Enough to fill the bus. With more, all the pieces would arrive together, at the end.
_WORD_BYTES = 16
_IN_FLIGHT = 8  # Words that a work-item loads at once.
_INFO = KernelInfo("transfer", (), 0)

_COPY = """\
  global uint* flag = (global uint*)(host + p2 + tile * {line});
  AWAIT;
  {before}
  #pragma unroll 1
  for (int turn = 0; turn < {turns}; ++turn) {{
    const uint first = tile * {piece} + turn * {count} * GROUP + thread;
    uint4 words[{count}];
    #pragma unroll
    for (int at = 0; at < {count}; ++at)
      words[at] = first + at * GROUP < p1 ? ((global uint4*)({source} + p0))[first + at * GROUP] : (uint4)(0);
    #pragma unroll
    for (int at = 0; at < {count}; ++at)
      if (first + at * GROUP < p1) ((global uint4*)({target} + p0))[first + at * GROUP] = words[at];
  }}
  {after}"""
_POISON = """\
  AWAIT;
  for (uint word = tile * GROUP + thread; word < p1; word += tiles * GROUP)
    ((global uint4*)(arena + p0))[word] = (uint4)(~0u);"""
_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"


def fetch_task(span: range, flags: int, target: OpenclTarget) -> TileTask:
    """Each piece waits for the host to raise its flag."""
    wait = f"if (thread == 0) await_host(flag, FAULT + 2); {_BARRIER}"
    return _task(span, flags, target, {"source": "host", "target": "arena", "before": wait, "after": ""})


def delivery_task(span: range, flags: int, target: OpenclTarget) -> TileTask:
    """Each piece raises its flag for the host."""
    signal = f"{_BARRIER} release_to_host(flag);"
    return _task(span, flags, target, {"source": "arena", "target": "host", "before": "", "after": signal})


def poison_task(span: range, target: OpenclTarget) -> TileTask:
    """Fills tensors with NaN for the next run, while the host goes on."""
    tiles = min(ceil_div(len(span), PIECE_BYTES), target.slots)
    return TileTask(_INFO, _POISON, [span.start, len(span) // _WORD_BYTES], tiles, target.slots, 0, 0)


def _task(span: range, flags: int, target: OpenclTarget, parts: dict[str, str]) -> TileTask:
    piece = PIECE_BYTES // _WORD_BYTES
    count = min(_IN_FLIGHT, piece // target.group)
    turns = piece // target.group // count
    return TileTask(
        _INFO,
        _COPY.format(line=LINE_BYTES, piece=piece, count=count, turns=turns, **parts),
        [span.start, len(span) // _WORD_BYTES, flags],
        tiles=ceil_div(len(span), PIECE_BYTES),
        slots=SLOTS,
        scratch_bytes=0,
        microseconds=len(span) * TRANSFER_BYTE,
    )
