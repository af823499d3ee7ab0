"""The backends by name. A backend's folder is imported only when it is asked for."""

from __future__ import annotations

from importlib import import_module
from typing import NamedTuple

from neurun.config import Settings, Tuning
from neurun.errors import ConfigError
from neurun.plan.backend import Backend
from neurun.records import BackendInfo


class Entry(NamedTuple):
    class_name: str  # In neurun.backend.<name>.
    aliases: tuple[str, ...] = ()
    has_own_memory: bool = False


REFERENCE = "reference"  # It runs everything.
BACKENDS = {
    "cpu": Entry("CpuBackend", ("acl_neon", "xnnpack", "ruy", "ggml")),
    "opencl": Entry("OpenclBackend", ("acl_cl", "gpu_cl", "arm_compute"), has_own_memory=True),
    "srcn": Entry("SrcnBackend"),
    REFERENCE: Entry("ReferenceBackend"),
}
CHOICES = "choose from " + ", ".join(
    f"{name} ({', '.join(entry.aliases)})" if entry.aliases else name for name, entry in BACKENDS.items()
)


def canonical_backend(name: str) -> str:
    wanted = name.strip().lower()
    for canonical, entry in BACKENDS.items():
        if wanted == canonical or wanted in entry.aliases:
            return canonical
    raise ConfigError(f"there is no backend {name!r}", CHOICES)


def create_backend(name: str, tuning: Tuning) -> Backend:
    """Raises `ConfigError` if there is no such backend, or if it cannot run here."""
    name = canonical_backend(name)
    try:
        kind = getattr(import_module(f"neurun.backend.{name}"), BACKENDS[name].class_name)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"backend {name} cannot be loaded: {error}") from error
    return kind(tuning)


def describe_backend(name: str) -> BackendInfo:
    name = canonical_backend(name)
    aliases = BACKENDS[name].aliases
    try:
        return BackendInfo(name, aliases, create_backend(name, Settings({}, {}).tuning).device, None)
    except ConfigError as error:
        return BackendInfo(name, aliases, None, str(error))


def list_backends() -> list[BackendInfo]:
    return [describe_backend(name) for name in BACKENDS]
