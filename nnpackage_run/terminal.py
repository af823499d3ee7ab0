"""Text for people. Names come from untrusted models, so all of it passes through `printable`."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm

PATIENCE_SECONDS = 0.5  # Shorter work gets no bar, and does not pay for importing tqdm.


def printable(text: object) -> str:
    """Spells out control characters, so that a name cannot move the cursor or forge a line."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show(*lines: object) -> None:
    sys.stdout.write(_joined(lines))


def show_json(value: object) -> None:
    import json

    print(json.dumps(value, indent=2))


def notify(*lines: object) -> None:
    sys.stderr.write(_joined(lines))
    sys.stderr.flush()


def _joined(lines: Iterable[object]) -> str:
    """For one write, so that `| head` has taken it all before it closes the pipe."""
    return "".join(f"{printable(line)}\n" for line in lines)


class Rough(float):
    """A figure that a table shows with one decimal."""


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Aligned lines. Numbers stand to the right, and floats have three decimals."""
    rows = list(rows)
    numeric = [any(isinstance(row[column], int | float) for row in rows) for column in range(len(header))]
    texts = [list(header), *([cell_text(cell) for cell in row] for row in rows)]
    # One very long name must not pad every other row.
    widths = [min(60, max(map(len, column))) for column in zip(*texts, strict=True)]
    return [
        "  ".join(
            text.rjust(width) if right else text.ljust(width)
            for text, width, right in zip(row, widths, numeric, strict=True)
        ).rstrip()
        for row in texts
    ]


def cell_text(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.1f}" if isinstance(cell, Rough) else f"{cell:.3f}"
    return printable(cell)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class ProgressBar:
    """Called with the work done and the total. It appears only on a terminal, once the work proves long."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._enabled = sys.stderr.isatty()
        self._started = time.monotonic()
        self._bar: tqdm | None = None

    def __call__(self, done: int, total: int) -> None:
        if done >= total:
            self.close()
        elif self._bar is not None:
            self._bar.total = total
            self._bar.update(done - self._bar.n)
        elif self._enabled and time.monotonic() - self._started > PATIENCE_SECONDS:
            from tqdm import tqdm

            self._bar = tqdm(desc=self._label, initial=done, total=total, leave=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
