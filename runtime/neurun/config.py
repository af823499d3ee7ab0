"""One session's settings: from the API, then the environment, then the package's config file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from neurun.errors import ConfigError
from neurun.system import usable_cores

OP_PREFIX = "OP_BACKEND_"
EXECUTORS = ("Linear", "Dataflow", "Parallel")
MAX_THREADS = 1024

_KEYS = (
    "BACKENDS",
    "ENABLE_LOG",
    "EXECUTOR",
    "FP16_ENABLE",
    "GRAPH_DOT_DUMP",
    "MINMAX_DUMP",
    "NCNN_LAYOUT",
    "NUM_THREADS",
    "ONERT_LOG_ENABLE",
    "PROFILING_MODE",
    "RUY_THREADS",
    "TRACE_FILEPATH",
    "TRACING_MODE",
    "USE_SCHEDULER",
    "WORKSPACE_DIR",
    "XNNPACK_THREADS",
)
# A downloaded package must not choose where files are written, or where code is loaded from.
_NOT_FROM_PACKAGES = ("TRACE_FILEPATH", "WORKSPACE_DIR", "NEURUN_CACHE_DIR", "NEURUN_CACHE_MB")
_FALSE = ("0", "off", "false", "n", "no")


class Tuning(NamedTuple):
    """The settings that change a compiled segment."""

    isa: str = ""  # NEURUN_ISA; empty for the host's widest.
    reduced_precision: bool = False  # FP16_ENABLE
    planar: bool = True  # NCNN_LAYOUT is not NHWC.
    threads: int = 1  # It changes how work is shared, never a result.


class Settings:
    def __init__(
        self, given: Mapping[str, object], packaged: Mapping[str, str], inherit_placement: bool = True
    ) -> None:
        self.notices = [
            f"{key} in the package's config file is ignored; set it in the environment"
            for key in _NOT_FROM_PACKAGES
            if key in packaged
        ]
        packaged = {key: text for key, text in packaged.items() if key not in _NOT_FROM_PACKAGES}
        self._sources: list[dict[str, str]] = []
        for source in (given, environment_settings(), packaged):
            values = {key: text for key, value in source.items() if (text := str(value).strip())}
            if source is not given and not inherit_placement:
                values = {key: text for key, text in values.items() if not _places(key)}
            self._sources.append(values)

    def get(self, *keys: str) -> str:
        """The value of a key or of its older names, from the strongest source; empty if it is unset."""
        return self._find(keys)[1]

    def flag(self, *keys: str, default: bool = False) -> bool:
        text = self.get(*keys)
        return text.lower() not in _FALSE if text else default

    def integer(self, *keys: str, default: int = 0) -> int:
        key, text = self._find(keys)
        try:
            return int(text) if text else default
        except ValueError:
            raise ConfigError(f"{key} is {text!r}", "give a whole number") from None

    def with_prefix(self, prefix: str) -> list[tuple[int, str, str]]:
        """The source's rank (0 is strongest), the key and the value, of each such key in force."""
        found: dict[str, tuple[int, str, str]] = {}
        for rank, source in enumerate(self._sources):
            for key, text in source.items():
                if key.startswith(prefix):
                    found.setdefault(key, (rank, key, text))
        return sorted(found.values())

    def _find(self, keys: tuple[str, ...]) -> tuple[str, str]:
        found = ((key, source[key]) for source in self._sources for key in keys if key in source)
        return next(found, (keys[0], ""))

    @property
    def threads(self) -> int:
        return self.asked_threads or usable_cores()

    @property
    def asked_threads(self) -> int:
        """Zero if no setting says."""
        count = self.integer("NUM_THREADS", "RUY_THREADS", "XNNPACK_THREADS")
        if count > MAX_THREADS:
            raise ConfigError(f"{count} threads were asked for", f"NUM_THREADS is at most {MAX_THREADS}")
        return max(count, 0)

    @property
    def executor(self) -> str:
        text = self.get("EXECUTOR") or EXECUTORS[0]
        if text.capitalize() not in EXECUTORS:
            raise ConfigError(f"EXECUTOR is {text!r}", f"choose from {', '.join(EXECUTORS)}")
        return text.capitalize()

    @property
    def tuning(self) -> Tuning:
        planar = self.get("NCNN_LAYOUT").upper() != "NHWC"
        return Tuning(self.get("NEURUN_ISA").lower(), self.flag("FP16_ENABLE"), planar, self.threads)

    @property
    def workspace(self) -> str:
        return self.get("WORKSPACE_DIR") or "."


def given_settings(
    settings: Mapping[str, object] | None,
    backend: str | None,
    op_backends: Mapping[str | int, str] | None,
    threads: int | None,
) -> dict[str, object]:
    """A session's arguments, under the keys that they stand for."""
    given = dict(settings or {})
    named = {OP_PREFIX + key: name for key, name in (op_backends or {}).items() if isinstance(key, str)}
    mapped = [f"{key}={name}" for key, name in (op_backends or {}).items() if not isinstance(key, str)]
    arguments = {
        f"{OP_PREFIX}ALLOPS": backend,
        f"{OP_PREFIX}MAP": ";".join(mapped) or None,
        "NUM_THREADS": threads,
    }
    return {
        key: value
        for source in (given, arguments, named)
        for key, value in source.items()
        if value is not None
    }


def environment_settings() -> dict[str, str]:
    """The environment variables that a session reads."""
    return {
        key: os.environ[key] for key in os.environ if key in _KEYS or key.startswith((OP_PREFIX, "NEURUN_"))
    }


def _places(key: str) -> bool:
    return key.startswith(OP_PREFIX) or key in ("BACKENDS", "USE_SCHEDULER", "PROFILING_MODE")
