"""The `nnpackage_run` command."""
