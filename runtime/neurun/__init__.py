"""Runs circle and tflite models on code generated for the model and the machine."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from neurun.errors import (  # noqa: F401
    AccuracyError,
    CancelledError,
    ConfigError,
    InputError,
    LimitError,
    ModelError,
    NeurunError,
    RunError,
    UnsupportedError,
)

__version__ = "0.1.0"

# Everything else loads on first use, so that importing this package does not import NumPy.
if TYPE_CHECKING:
    from neurun.config import environment_settings  # noqa: F401
    from neurun.executor.arrays import convert_input  # noqa: F401
    from neurun.frontend.package import Package, open_package  # noqa: F401
    from neurun.ops.custom import register_operator  # noqa: F401
    from neurun.placement.backends import canonical_backend, describe_backend, list_backends  # noqa: F401
    from neurun.plan.cache import cache_directory, cache_is_usable, cache_usage, clear_cache  # noqa: F401
    from neurun.records import (  # noqa: F401
        BackendInfo,
        Intermediate,
        KernelTiming,
        Placed,
        SegmentInfo,
        TensorInfo,
        Transfer,
    )
    from neurun.session import Session  # noqa: F401
    from neurun.system import usable_cores  # noqa: F401

_MODULES = ("analysis", "board", "export", "generation", "limits", "nnapi", "quantization")
_HOMES = {
    "BackendInfo": "records",
    "Intermediate": "records",
    "KernelTiming": "records",
    "Package": "frontend.package",
    "Placed": "records",
    "SegmentInfo": "records",
    "Session": "session",
    "TensorInfo": "records",
    "Transfer": "records",
    "cache_directory": "plan.cache",
    "cache_is_usable": "plan.cache",
    "cache_usage": "plan.cache",
    "canonical_backend": "placement.backends",
    "clear_cache": "plan.cache",
    "convert_input": "executor.arrays",
    "describe_backend": "placement.backends",
    "environment_settings": "config",
    "list_backends": "placement.backends",
    "open_package": "frontend.package",
    "register_operator": "ops.custom",
    "usable_cores": "system",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES and name not in _MODULES:
        raise AttributeError(f"module 'neurun' has no attribute {name!r}")
    import_module("neurun.system").check_platform()
    if name in _MODULES:
        return import_module(f"neurun.{name}")
    return getattr(import_module(f"neurun.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
