"""What the command line asked for."""

from types import SimpleNamespace


class Options(SimpleNamespace):
    """The parsed flags, named as on the command line; `path` is the package, however it was given.

    `board` is what `--target` and `--launcher` name, or None.
    The runner adds `samples`: the `DataSet` of `--load`, or None.
    """
