"""Option types, and the options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

Function = TypeVar("Function", bound=Callable[..., Any])

HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
FROM_FILE = "h5"


class Bounded(click.ParamType):
    """Unlike click's ranges it refuses NaN, which as a tolerance would let everything pass."""

    name = "number"

    def __init__(self, kind: click.ParamType, least: float, most: float) -> None:
        self._kind, self._least, self._most = kind, least, most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = self._kind.convert(value, param, ctx)
        if not self._least <= number <= self._most:
            self.fail(f"{value} is not between {self._least:g} and {self._most:g}.", param, ctx)
        return number


AMOUNT = Bounded(click.FLOAT, 0, 1e300)
SECONDS = Bounded(click.FLOAT, 0.001, 1e6)
COUNT = Bounded(click.INT, 0, 1e12)
POSITIVE = Bounded(click.INT, 1, 1e12)


class IndexedList(click.ParamType):
    """Upstream's flat JSON list of positions and values, as a dict."""

    name = "json"

    def __init__(self, shapes: bool, word: str | None = None) -> None:
        self._shapes = shapes
        self._word = word

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value.lower() == self._word:
            return self._word
        import json

        try:
            items = json.loads(value)
            pairs = list(zip(items[0::2], items[1::2], strict=True))
        except (ValueError, TypeError, KeyError, RecursionError):
            pairs = None
        if pairs is None or not all(_is_count(key) and self._is_value(item) for key, item in pairs):
            example = "shapes, like '[0, [1, 224, 224, 3]]'" if self._shapes else "sizes, like '[0, 4000]'"
            self.fail(f"{value[:60]!r} is not a list of positions and {example}.", param, ctx)
        return {key: tuple(item) if self._shapes else item for key, item in pairs}

    def _is_value(self, item: object) -> bool:
        return isinstance(item, list) and all(map(_is_count, item)) if self._shapes else _is_count(item)


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


class Channels(click.ParamType):
    """One number, or one for each channel."""

    name = "a[,b,c]"

    def __init__(self, least: float) -> None:
        self._number = Bounded(click.FLOAT, least, 1e6)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        words = value.strip("[]()").replace(",", " ").split() or [value]
        return tuple(self._number.convert(word, param, ctx) for word in words)


class _EmptyIsUnset(click.Option):
    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        return None if value == "" else super().type_cast_value(ctx, value)


def optional(*names: str, **attributes: Any) -> Callable[[Function], Function]:
    """An option that scripts pass as `--load "$FILE"` whether they have a value or not."""
    return click.option(*names, cls=_EmptyIsUnset, **attributes)


def combined(*decorators: Callable[[Function], Function]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


tolerance_options = combined(
    click.option("--atol", type=AMOUNT, help="Floats may differ by ATOL + RTOL * |expected|."),
    click.option(
        "--rtol",
        type=AMOUNT,
        help="Without these two: by 0.001, and by 1% of the largest expected magnitude.",
    ),
    click.option("--steps", type=COUNT, default=0, help="Steps that quantised values may differ by."),
    click.option(
        "--top-k",
        "--top_k",
        type=POSITIVE,
        help="For classifiers: compare only which K classes score highest.",
    ),
)
image_options = combined(
    optional("--mean", type=Channels(-1e6), help="An image's pixel becomes (pixel - MEAN) / STD."),
    optional("--std", type=Channels(1e-6), help="Pixels go up to 255, or up to 1 if these are fractions."),
)
samples_options = combined(
    click.option(
        "--load",
        "-l",
        metavar="PATH",
        help="Samples: a tensor file, an image or a folder. Default: the package's input.h5, or random ones.",
    ),
    image_options,
)
plugin_option = click.option(
    "--plugin",
    "plugins",
    multiple=True,
    metavar="FILE.py",
    help="Run a file that registers custom operators.",
)
board_options = combined(
    optional("--target", metavar="TARGET", help="What --launcher runs on: see `nnpkg targets`."),
    optional("--launcher", metavar="COMMAND", help="Compile here, and run through this, as on a board."),
)
signature_option = optional("--signature", metavar="KEY", help="The entry point to run.")
force_float_option = click.option(
    "--force_float", is_flag=True, help="Give and take float32 at quantised inputs and outputs."
)
seed_option = click.option("--seed", type=int, default=1, help="Seed of the random inputs; 1 is upstream's.")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
