"""Compiles a model into a C header, libraries and a static executable, which need no Python."""

from neurun.export.model import ExportedModel, TargetInfo, list_targets

__all__ = ["ExportedModel", "TargetInfo", "list_targets"]
