"""A model's state, which its signatures share, and which stays on a device between runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from neurun.plan.backend import DevicePort


class Residency(NamedTuple):
    """What one plan does with the state, by position."""

    ports: dict[int, DevicePort]  # Updated on a device, where it can stay.
    on_host: list[int]  # Otherwise read or replaced.


class State(list[Any]):
    """Arrays that only the session has. One is out of date for as long as a device holds its values."""

    def __init__(self, arrays: Any = ()) -> None:
        super().__init__(arrays)
        self.holders: dict[int, DevicePort] = {}
        self._settled_for: Residency | None = None

    def fetch(self) -> None:
        """Brings every array up to date."""
        for at in list(self.holders):
            self._fetch(at)

    def _fetch(self, at: int) -> None:
        self._settled_for = None
        if holder := self.holders.get(at):
            holder.runner.fetch(holder.port)
            del self.holders[at]

    def restore(self, values: list[Any], are_initial: bool = False) -> None:
        """Uses the same memory again where it can, since a cache may be large."""
        self.holders, self._settled_for = {}, None
        for at, (old, new) in enumerate(zip(self, values, strict=True)):
            if old.shape == new.shape and old.flags.writeable:
                old[...] = new
            else:
                self[at] = new if are_initial else new.copy()

    @contextmanager
    def resident(self, residency: Residency) -> Iterator[None]:
        """Stands around a run. It moves nothing unless something else has used the state since the last."""
        if self._settled_for is not residency:
            self._settled_for = None
            for at in residency.on_host:
                self._fetch(at)
            for at, place in residency.ports.items():
                if self.holders.get(at) != place:
                    place.runner.hold(place.port, self.holders.get(at) or self[at])
                    self[at], self.holders[at] = place.runner.inputs[place.port], place
            self._settled_for = residency
        runners = {place.runner for place in residency.ports.values()}
        try:
            for runner in runners:
                runner.keeps_updates = True
            yield
        finally:
            for runner in runners:
                runner.keeps_updates = False
