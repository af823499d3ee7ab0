"""A list of primitives under rewriting, indexed by the tensors that they touch."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

from neurun.compiling import checkpoint
from neurun.ir.primitives import Primitive, Scatter
from neurun.ir.tensor import Tensor
from neurun.ir.view import View

P = TypeVar("P", bound=Primitive)

MAX_PROVENANCE = 1024  # Operators that one kernel names. Bounds the work on an endless chain of reshapes.


def with_provenance(primitive: P, other: Primitive) -> P:
    """The primitive, noting that it now does some of the other's work."""
    if len(primitive.operators) + len(other.operators) > MAX_PROVENANCE:
        return primitive
    return primitive.with_operators(primitive.operators | other.operators)


def _elements(primitive: Primitive, written: View) -> int:
    """A scatter counts as more than its tensor has, since it may write any element again."""
    return written.tensor.size + 1 if isinstance(primitive, Scatter) else written.distinct


class Program:
    """A slot keeps its number, which is its place in the order of execution, through every rewrite."""

    def __init__(self, primitives: Iterable[Primitive], external: Iterable[Tensor]) -> None:
        self.external = set(external)
        self.readers: dict[Tensor, set[int]] = defaultdict(set)
        self.writers: dict[Tensor, set[int]] = defaultdict(set)
        self.last_asked: dict[Tensor, int] = {}  # By `move_tensor`.
        # A recurrent layer's output has a writer for each step, so no question may go through them all.
        self._write_order: dict[Tensor, list[int]] = defaultdict(list)
        self._elements_written: dict[Tensor, int] = defaultdict(int)
        self._slots: list[Primitive | None] = []
        for slot, primitive in enumerate(primitives):
            self._slots.append(None)
            self[slot] = primitive

    def __getitem__(self, slot: int) -> Primitive:
        primitive = self._slots[slot]
        assert primitive is not None
        return primitive

    def __setitem__(self, slot: int, primitive: Primitive) -> None:
        checkpoint()
        del self[slot]
        self._slots[slot] = primitive
        for view in primitive.reads():
            self.readers[view.tensor].add(slot)
        for view in primitive.writes():
            self.writers[view.tensor].add(slot)
            insort(self._write_order[view.tensor], slot)
            self._elements_written[view.tensor] += _elements(primitive, view)

    def __delitem__(self, slot: int) -> None:
        if (primitive := self._slots[slot]) is not None:
            for view in primitive.reads():
                self.readers[view.tensor].discard(slot)
            for view in primitive.writes():
                self.writers[view.tensor].discard(slot)
                order = self._write_order[view.tensor]
                del order[bisect_left(order, slot)]
                self._elements_written[view.tensor] -= _elements(primitive, view)
        self._slots[slot] = None

    def slots(self, backwards: bool = False) -> Iterator[int]:
        """The slots that are still filled when their turn comes."""
        order = range(len(self._slots))
        for slot in order[::-1] if backwards else order:
            if self._slots[slot] is not None:
                checkpoint()
                yield slot

    def primitives(self) -> list[Primitive]:
        return [self[slot] for slot in self.slots()]

    def drain(self) -> Iterator[Primitive]:
        """Hands the primitives over, keeping neither them nor their constants."""
        self.readers.clear()
        self.last_asked.clear()
        for slot in self.slots():
            primitive, self._slots[slot] = self[slot], None
            yield primitive

    def producer(self, tensor: Tensor) -> int | None:
        """The one slot that writes an internal tensor, if there is just one."""
        writers = self.writers[tensor]
        return self._write_order[tensor][-1] if len(writers) == 1 and tensor not in self.external else None

    def can_delay(self, slot: int, until: int) -> bool:
        """Whether the slot's operands stay as they are up to and including a later slot."""
        orders = (self._write_order[view.tensor] for view in self[slot].reads())
        return all(bisect_right(order, until) <= bisect_right(order, slot) for order in orders)

    def last_writer(self, tensor: Tensor) -> int:
        """-1 if it has none."""
        order = self._write_order[tensor]
        return order[-1] if order else -1

    def is_written_once(self, tensor: Tensor) -> bool:
        """Whether its writers divide it among themselves, so that no element ever changes."""
        return not tensor.variable and self._elements_written[tensor] == tensor.size

    def drop_unused(self) -> None:
        for slot in self.slots(backwards=True):
            primitive = self[slot]
            used = [each for each in primitive.stores if self._is_used(each.view.tensor)]
            if not used:
                del self[slot]
            elif len(used) < len(primitive.stores):
                self[slot] = primitive.replaced(stores=tuple(used))

    def _is_used(self, tensor: Tensor) -> bool:
        return tensor in self.external or bool(self.readers[tensor])
