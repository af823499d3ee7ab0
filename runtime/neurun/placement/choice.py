"""One session's placement: reads the settings, opens the backends that they name, and sums up the result."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

from neurun.config import OP_PREFIX, Settings
from neurun.errors import ConfigError
from neurun.placement.backends import BACKENDS, CHOICES, REFERENCE, canonical_backend, create_backend
from neurun.placement.decision import Decision
from neurun.placement.requests import ALL_KEY, EXEC_TIME_FILE, MAP_KEY, Demand, Requests, parse_map
from neurun.plan.backend import Backend
from neurun.records import Placed

if TYPE_CHECKING:
    from neurun.placement.exec_times import ExecTimes
    from neurun.placement.placer import Placer


class Choice:
    def __init__(self, settings: Settings, strict: bool) -> None:
        self.backends: dict[str, Backend] = {}
        self.notices: list[str] = []
        self.measuring = settings.flag("PROFILING_MODE")
        self.scheduling = settings.flag("USE_SCHEDULER")
        self._tuning = settings.tuning
        self._aliases: dict[str, str] = {}
        self._open(REFERENCE)

        everything, keyed, mapped = "", [], {}
        for rank, key, text in settings.with_prefix(OP_PREFIX):
            if key == MAP_KEY:
                mapped = {index: self._demand(key, name, rank) for index, name in parse_map(text).items()}
            elif key == ALL_KEY:
                everything = self._demand(key, text, rank).backend
            else:
                keyed.append(self._demand(key, text, rank))
        listed = settings.get("BACKENDS")
        preferences = self._listed(listed) if listed else self._default(everything)
        self.requests = Requests(preferences, bool(listed), everything, tuple(keyed), mapped, strict)
        # Whether one plan may serve many sizes. `reference` stays an oracle, and `srcn` has no masks.
        first = everything or next(iter(preferences), REFERENCE)
        is_exact = settings.flag("NEURUN_EXACT_SHAPES") or self.measuring or self.scheduling
        self.pads = first in ("cpu", "opencl") and not is_exact
        self._follows_times = self.scheduling and not everything
        self.recorded_times = self._read_times() if self._follows_times or self.measuring else None

    @cached_property
    def times(self) -> ExecTimes:
        from neurun.placement.exec_times import ExecTimes

        return ExecTimes(self.recorded_times)

    @cached_property
    def placer(self) -> Placer:
        from neurun.placement.placer import Placer
        from neurun.placement.scheduler import Scheduler

        if self._follows_times:
            return Scheduler(self.requests, self.backends, self.times)
        return Placer(self.requests, self.backends)

    def _read_times(self) -> bytes | None:
        if os.path.isfile(EXEC_TIME_FILE):
            with open(EXEC_TIME_FILE, "rb") as file:
                return file.read()
        if self.measuring:
            return None
        raise ConfigError(
            f"USE_SCHEDULER needs {EXEC_TIME_FILE} in the current directory", "run once with PROFILING_MODE=1"
        )

    def _open(self, spelling: str) -> str:
        name = canonical_backend(spelling)
        if name not in self.backends:
            self.backends[name] = create_backend(name, self._tuning)
        if spelling.lower() != name:
            self._aliases[spelling.lower()] = name
        return name

    def _demand(self, key: str, spelling: str, rank: int) -> Demand:
        try:
            return Demand(key, self._open(spelling), rank)
        except ConfigError as error:
            hint = error.hint if error.hint == CHOICES else "; or ".join(filter(None, (error.hint, CHOICES)))
            raise ConfigError(f"{key}: {error.message}", hint) from error

    def _try(self, spellings: list[str]) -> tuple[tuple[str, ...], str]:
        """The backends that open, and what is wrong with the rest."""
        usable, problems = [], []
        for spelling in spellings:
            try:
                usable.append(self._open(spelling))
            except ConfigError as error:
                problems.append(f"{spelling} ({error.message if error.hint == CHOICES else error})")
        return tuple(dict.fromkeys(usable)), ", ".join(problems)

    def _listed(self, text: str) -> tuple[str, ...]:
        usable, problems = self._try([item.strip() for item in text.split(";") if item.strip()])
        if not usable:
            raise ConfigError(
                f"BACKENDS has no usable entry: {problems or repr(text)}", f"{CHOICES}, separated by ';'"
            )
        if problems:
            self.notices.append(f"BACKENDS: skipped {problems}")
        return usable

    def _default(self, everything: str) -> tuple[str, ...]:
        if everything == REFERENCE:
            return ()
        if self.measuring or self.scheduling:
            return self._try([name for name in BACKENDS if name != REFERENCE])[0]
        try:
            return (self._open("cpu"),)
        except ConfigError as error:
            if self._tuning.isa and find_spec("llvmlite"):  # The fault lies in NEURUN_ISA.
                raise
            self.notices.append(f"running on reference, which is slow: {error}")
            return ()

    def summary(self, placement: list[Placed], decisions: Collection[Decision]) -> str:
        """One line on what runs where."""
        requests = self.requests
        counts = Counter(each.backend for each in placement if each.ran)
        asked = [requests.all_operators]
        asked += [demand.backend for demand in (*requests.mapped.values(), *requests.keyed)]
        asked += requests.preferences[:1] if requests.listed else []
        parts = []
        for name in dict.fromkeys(filter(None, [*counts, *asked])):
            device = f" ({self.backends[name].device})" if BACKENDS[name].has_own_memory else ""
            parts.append(f"{counts[name]} on {name}{device}")
        if idle := len(placement) - counts.total():
            parts.append(f"{idle} with nothing to run")
        notes = [f"{alias} is {name}" for alias, name in self._aliases.items()]
        met = Counter(each.cause.key for each in decisions if isinstance(each.cause, Demand))
        keys = dict.fromkeys(demand.key for demand in (*requests.keyed, *requests.mapped.values()))
        notes += [f"{key} places {met[key]}" for key in keys]
        missed = (each for each in decisions if each.misses_demand)
        notes += dict.fromkeys(f"{each.reason}, so it runs on {each.backend}" for each in missed)
        return "; ".join([f"operators: {', '.join(parts) or 'none'}", *notes])
