"""Finds the settings that a board cannot follow: it runs the `cpu` backend, and writes no files."""

from collections.abc import Iterator
from contextlib import suppress

from neurun.config import OP_PREFIX, Settings
from neurun.errors import ConfigError
from neurun.placement.backends import canonical_backend
from neurun.placement.requests import MAP_KEY, parse_map

_SWITCHES = ("GRAPH_DOT_DUMP", "MINMAX_DUMP", "PROFILING_MODE", "TRACING_MODE", "USE_SCHEDULER")


def unfit_keys(settings: Settings) -> Iterator[str]:
    yield from filter(settings.flag, _SWITCHES)
    yield from filter(settings.get, ["TRACE_FILEPATH"])
    if (listed := settings.get("BACKENDS")) and not any(map(_is_cpu, listed.split(";"))):
        yield "BACKENDS"
    for _, key, text in settings.with_prefix(OP_PREFIX):
        if not all(map(_is_cpu, parse_map(text).values() if key == MAP_KEY else [text])):
            yield key


def _is_cpu(spelling: str) -> bool:
    with suppress(ConfigError):
        return canonical_backend(spelling.strip()) == "cpu"
    return False
