"""The `nnpkg` command: a module for each subcommand."""
