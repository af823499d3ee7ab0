"""What a build does that pyproject.toml cannot say."""

import compileall
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface


class OmitLlvmliteOnMusl(MetadataHookInterface):
    """It has no wheel for Alpine, where pip would try to build it, and no marker names the C library."""

    def update(self, metadata: dict[str, Any]) -> None:
        if "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or ""):
            metadata["dependencies"] = [each for each in metadata["dependencies"] if "llvmlite" not in each]


class CompileSources(BuildHookInterface):
    """Gives an editable install the bytecode that pip writes for any other.

    Where Python cannot write it, as under PYTHONDONTWRITEBYTECODE in many CI images, compiling our sources at
    each start takes longer than loading and running most models.
    """

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            for package in self.build_config.packages:
                compileall.compile_dir(Path(self.root, package), quiet=2)
