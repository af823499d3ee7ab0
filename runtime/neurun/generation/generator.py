"""From a prompt to text, a token at a time."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from neurun.errors import InputError, RunError
from neurun.generation import formats
from neurun.generation.decoder import Decoder
from neurun.generation.tokenizers import TextStream
from neurun.system import release_free_memory

Ending = Literal["end token", "stop text", "max tokens", "cache full"]


class Generation(NamedTuple):
    text: str
    tokens: list[int]  # With the end token, if one came.
    prompt_tokens: list[int]
    ending: Ending
    first_token_seconds: float  # From the start of the prefill. Compiling comes before that.
    tokens_per_second: float | None  # Of those after the first.


def _chosen(logits: np.ndarray, temperature: float, rng: np.random.Generator) -> int:
    best = int(logits.argmax())  # Or the first NaN.
    if not math.isfinite(logits[best]):
        raise RunError(
            f"the model gave a logit of {logits[best]}", "nnpkg verify names the first NaN or infinity"
        )
    if not temperature:
        return best
    with np.errstate(over="ignore"):
        totals = np.exp((logits.astype(np.float64) - logits[best]) / temperature).cumsum()
    return int(totals.searchsorted(rng.random() * totals[-1], "right"))


class Generator:
    """`model` and `options` are as for `Session`. `tokenizer` is a path, for a model that is no bundle."""

    def __init__(self, model: Any, tokenizer: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self.decoder = Decoder(model, **options)
        package = self.decoder.session.package
        if tokenizer is None:
            self._format = formats.of_bundle(package.bundle if package else {})
        else:
            self._format = formats.of_checkpoint(os.fspath(tokenizer))
        release_free_memory()  # Parsing a tokenizer takes twice what it keeps.

    def generate(
        self,
        prompt: str,
        *,
        system: str | None = None,
        raw: bool = False,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        temperature: float = 0.0,
        seed: int = 1,
        on_text: Callable[[str], object] | None = None,
    ) -> Generation:
        """Starts a new sequence. `on_text` is given each part of the text as it comes."""
        stops = [stop] if isinstance(stop, str) else list(stop)
        if (
            not 0 <= temperature < math.inf
            or seed < 0
            or (max_tokens is not None and max_tokens < 1)
            or "" in stops
        ):
            raise InputError(
                "temperature and seed must be 0 or more, max_tokens 1 or more, and no stop text empty"
            )
        decoder, chat, rng = self.decoder, self._format, np.random.default_rng(seed)
        given = chat.tokens(prompt, system, raw)
        decoder.position = 0
        decoder.prepare(given)
        decoder.reset()
        stream = TextStream(chat.tokenizer, given, [*chat.stop_texts, *stops])
        tokens: list[int] = []
        parts: list[str] = []

        def emit(text: str) -> None:
            parts.append(text)
            if text and on_text:
                on_text(text)

        times = [perf_counter()]
        ending: Ending | None = None
        while ending is None:
            # A model's table may be padded past the tokenizer's last token.
            logits = decoder.feed(tokens[-1:] or given)[: chat.tokenizer.size]
            tokens.append(token := _chosen(logits, temperature, rng))
            times.append(perf_counter())
            if token in chat.stop_tokens:
                ending = "end token"
                break
            emit(stream.add(token))
            if stream.stopped:
                ending = "stop text"
            elif len(tokens) == max_tokens:
                ending = "max tokens"
            elif decoder.position == decoder.capacity:
                ending = "cache full"
        emit(stream.rest())
        rate = (len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else None
        return Generation("".join(parts), tokens, given, ending, times[1] - times[0], rate)

    def close(self) -> None:
        self.decoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
