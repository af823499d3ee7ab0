"""Reads the placement settings, and opens the backends that they name."""

from __future__ import annotations

from collections import Counter
from importlib.util import find_spec

from neurun.config import OP_PREFIX, Settings
from neurun.errors import ConfigError
from neurun.placement.backends import BACKENDS, CHOICES, canonical_backend, create_backend
from neurun.plan.backend import Backend
from neurun.plan.compiled import Requests
from neurun.records import Placed


class Choice:
    def __init__(self, settings: Settings, strict: bool) -> None:
        self.backends: dict[str, Backend] = {}
        self.notices: list[str] = []
        self.measuring = settings.flag("PROFILING_MODE")
        self.scheduling = settings.flag("USE_SCHEDULER")
        self._tuning = settings.tuning
        self._aliases: dict[str, str] = {}
        self._open("reference")

        everything, keyed, mapped = "", [], {}
        for rank, suffix, text in settings.with_prefix(OP_PREFIX):
            if suffix == "MAP":
                mapped = {index: self._demand("MAP", name) for index, name in _parse_map(text).items()}
            elif suffix == "ALLOPS":
                everything = self._demand(suffix, text)
            else:
                keyed.append((rank, suffix, self._demand(suffix, text)))
        listed = settings.get("BACKENDS")
        preferences = self._listed(listed) if listed else self._default(everything)
        self.requests = Requests(preferences, bool(listed), everything, tuple(keyed), mapped, strict)

    def _open(self, spelling: str) -> str:
        name = canonical_backend(spelling)
        if name not in self.backends:
            self.backends[name] = create_backend(name, self._tuning)
        if spelling.lower() != name:
            self._aliases[spelling.lower()] = name
        return name

    def _demand(self, suffix: str, spelling: str) -> str:
        try:
            return self._open(spelling)
        except ConfigError as error:
            hint = error.hint if error.hint == CHOICES else "; or ".join(filter(None, (error.hint, CHOICES)))
            raise ConfigError(f"{OP_PREFIX}{suffix}: {error.message}", hint) from error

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
        if everything == "reference":
            return ()
        if self.measuring or self.scheduling:
            return self._try([name for name in BACKENDS if name != "reference"])[0]
        try:
            return (self._open("cpu"),)
        except ConfigError as error:
            if self._tuning.isa and find_spec("llvmlite"):  # The fault lies in NEURUN_ISA.
                raise
            self.notices.append(f"running on reference, which is slow: {error}")
            return ()

    def summary(self, placement: list[Placed]) -> str:
        """One line on what runs where."""
        counts = Counter(each.backend for each in placement if each.ran)
        asked = [self.requests.all_operators, *self.requests.mapped.values()]
        asked += [name for _, _, name in self.requests.keyed]
        asked += self.requests.preferences[:1] if self.requests.listed else []
        parts = []
        for name in dict.fromkeys(filter(None, [*counts, *asked])):
            device = f" ({self.backends[name].device})" if BACKENDS[name].has_own_memory else ""
            parts.append(f"{counts[name]} on {name}{device}")
        if idle := len(placement) - counts.total():
            parts.append(f"{idle} with nothing to run")
        notes = [f"{alias} is {name}" for alias, name in self._aliases.items()]
        reasons = Counter(each.reason for each in placement if each.ran)
        keys = [suffix for _, suffix, _ in self.requests.keyed] + ["MAP"] * bool(self.requests.mapped)
        notes += [f"{OP_PREFIX}{suffix} places {reasons[OP_PREFIX + suffix]}" for suffix in keys]
        # A reason that starts with a key and says more is that of a demand that could not be met.
        unmet = (each for each in placement if each.reason.startswith(OP_PREFIX) and " " in each.reason)
        notes += dict.fromkeys(f"{each.reason}, so it runs on {each.backend}" for each in unmet)
        return "; ".join([f"operators: {', '.join(parts) or 'none'}", *notes])


def _parse_map(text: str) -> dict[int, str]:
    mapped: dict[int, str] = {}
    for item in filter(str.strip, text.split(";")):
        index, _, name = (part.strip() for part in item.partition("="))
        if not (index.isdecimal() and len(index) < 10 and name) or "=" in name:
            raise ConfigError(f"{OP_PREFIX}MAP holds {item!r}", "write it as 0=cpu;3=opencl")
        mapped.setdefault(int(index), name)
    return mapped
