"""What `verify` reports. Operators are numbered as in `Session.placement`."""

from __future__ import annotations

from typing import NamedTuple

from neurun.analysis.piece import Piece

LISTED_OPERATORS = 12


class Fault(NamedTuple):
    kernel: str  # Empty if no single kernel can be blamed.
    backend: str
    operators: list[tuple[int, str]]  # The index and the name of each that the kernel computes a part of.
    wrong_alone: list[int]  # Those that are also wrong when compiled with no other.
    tensor: str
    problem: str
    piece: Piece | None  # It reproduces the fault.

    def __str__(self) -> str:
        names = [f"operator {index} ({op})" for index, op in self.operators]
        listed = ", ".join(names[:LISTED_OPERATORS]) + (", and more" if names[LISTED_OPERATORS:] else "")
        where = f"Kernel {self.kernel!r}" if self.kernel else "The run"
        text = f"{where} on {self.backend} is wrong: {self.problem}."
        if names:
            text += f" It computes {listed}."
        if len(names) > 1 and self.wrong_alone:
            text += f" Operator {self.wrong_alone[0]} is also wrong on its own."
        elif names and not self.wrong_alone:
            text += " No operator is wrong on its own."
        return text


class NonFinite(NamedTuple):
    """The first NaN or infinity on the reference backend. One that only another backend gives is a fault."""

    operator: int | None  # None for an input of the model.
    op: str
    tensor: str
    kind: str  # "NaN" or "infinity".
    count: int  # type: ignore[assignment]
    piece: Piece | None

    def __str__(self) -> str:
        source = (
            "is in an input" if self.operator is None else f"comes from operator {self.operator} ({self.op})"
        )
        return (
            f"The first {self.kind} {source}: {self.count:,} of the values of {self.tensor!r} are not finite."
        )


class Verdict(NamedTuple):
    fault: Fault | None
    non_finite: NonFinite | None
    kernels: int  # How many were held against the reference; none if it ran everything itself.
    backends: list[str]  # Those that made them.
    rounding: float  # The largest float error that passed, as a share of its tensor's largest value.
    notices: list[str]
