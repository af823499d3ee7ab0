from __future__ import annotations

import re
import sys
from typing import Any

import click

from neurun import generation
from nnpackage_run import files, flags
from nnpackage_run.plugins import load_plugins
from nnpackage_run.terminal import ProgressBar, counted, notify, printable, show_json

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@click.command()
@click.argument("path", metavar="MODEL")
@click.option("--prompt", "-p", required=True, metavar="TEXT", help="What to answer; - reads it from stdin.")
@flags.optional("--tokenizer", metavar="PATH", help="A tokenizer.json, a SentencePiece model, or its folder.")
@click.option("--system", metavar="TEXT", help="A system message.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option(
    "--max-tokens", "--max_tokens", "-n", type=flags.POSITIVE, metavar="N", help="Stop after so many."
)
@click.option("--stop", multiple=True, metavar="TEXT", help="Stop before this text. It may be repeated.")
@click.option(
    "--temperature", type=flags.AMOUNT, default=0.0, help="Sample; 0, the default, takes the likeliest."
)
@click.option("--seed", type=flags.COUNT, default=1, help="Seed of the sampling; default: 1.")
@click.option("--strict", is_flag=True, help="Fail if the chosen backend lacks an operator.")
@flags.plugin_option
@flags.json_flag
def generate(
    path: str,
    prompt: str,
    tokenizer: str | None,
    strict: bool,
    plugins: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Answer a prompt with a language model, and time it.

    MODEL is a .litertlm or .task bundle; or, with --tokenizer, a model with prefill and decode signatures.
    """
    files.require(path, tokenizer)
    load_plugins(plugins)
    text = sys.stdin.buffer.read().decode(errors="surrogateescape") if prompt == "-" else prompt
    with generation.Generator(path, tokenizer, strict=strict, progress=ProgressBar("compiling")) as generator:
        result = generator.generate(text, on_text=None if as_json else _stream, **options)
        notices = generator.decoder.session.notices
    first_ms, rate = result.first_token_seconds * 1e3, result.tokens_per_second
    if as_json:
        fields = result._asdict()
        del fields["first_token_seconds"]
        show_json(fields | {"first_token_ms": first_ms})
    else:
        _stream("\n")
        notify(
            f"{counted(len(result.prompt_tokens), 'prompt token')}, first token in {first_ms:.1f} ms; "
            f"{counted(len(result.tokens), 'token')}{f' at {rate:.1f} a second' if rate else ''}; "
            f"stopped: {result.ending}"
        )
    notify(*(f"note: {notice}" for notice in notices))


def _stream(text: str) -> None:
    """A model may not move the cursor, but any script's letters, joiners and spaces pass."""
    sys.stdout.write(_CONTROLS.sub(lambda found: printable(found[0]), text))
    sys.stdout.flush()
