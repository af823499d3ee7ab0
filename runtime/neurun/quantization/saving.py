"""Chooses the file that a quantised model goes to."""

from __future__ import annotations

import os
from collections.abc import Sequence

from neurun.errors import ConfigError
from neurun.frontend.circle import schema
from neurun.frontend.package import open_package
from neurun.quantization.schemes import Scheme, scheme_named

IDENTIFIERS = {"circle": schema.CIRCLE, "tflite": schema.TFLITE}


def formats_for(scheme: Scheme, source_head: bytes) -> Sequence[str]:
    """The default comes first. A circle source may hold what tflite cannot."""
    return scheme.formats if source_head[4:8] == schema.TFLITE else ("circle",)


def quantized_path(source: str | os.PathLike, scheme: str, requested: str | os.PathLike | None = None) -> str:
    """Where to save the result: `requested`, or else beside the source. It is never a file of the source."""
    package = open_package(source)
    folder = package.path if os.path.isdir(package.path) else None
    if folder:
        stem = os.path.join(folder, os.path.basename(os.path.abspath(folder)))
    else:
        stem = os.path.splitext(package.path)[0]
    chosen = scheme_named(scheme)
    extension = formats_for(chosen, package.models[0].contents.head)[0]
    target = os.fspath(requested or f"{stem}_quantized_{chosen.tag}.{extension}")
    members = [each.name for each in package.models] + ["metadata/MANIFEST"]
    sources = [os.path.join(folder, name) for name in members] if folder else [package.path]
    if os.path.exists(target) and any(
        os.path.exists(each) and os.path.samefile(target, each) for each in sources
    ):
        raise ConfigError(f"the quantised model would overwrite its source, {target}", "choose another path")
    return target
