"""Lists the subcommands, and imports only the one that is asked for."""

from __future__ import annotations

import importlib

import click

import neurun
from nnpackage_run import flags

SUBCOMMANDS = (
    "diff",
    "test",
    "verify",
    "compare",
    "inspect",
    "pack",
    "generate",
    "export",
    "targets",
    "backends",
    "cache",
)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in SUBCOMMANDS:
            return None
        return getattr(importlib.import_module(f"{__package__}.{cmd_name}"), cmd_name)


@click.group(cls=_LazyGroup, context_settings=flags.HELP, no_args_is_help=False)
@click.version_option(neurun.__version__, message="nnpkg %(version)s")
def nnpkg() -> None:
    """Compare, test, debug and build nnpackages. To run one, use nnpackage_run.

    Exit status: 0 success, 1 usage or a missing file, 3 outputs differ, 255 failed.
    """
