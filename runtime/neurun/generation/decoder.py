"""Feeds tokens to a model's prefill and decode signatures, which keep their caches as state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun.errors import ConfigError, InputError, UnsupportedError
from neurun.ir.view import ceil_div
from neurun.records import TensorInfo
from neurun.session import Session

TOKENS, POSITIONS, MASK = ("tokens", "token_ids"), ("input_pos", "positions"), ("mask", "attn_mask")
WEIGHTS_COST = 6  # Reading the weights once takes as long as the arithmetic of so many tokens.


class TokenSignature:
    """A signature that takes a fixed number of tokens."""

    def __init__(self, session: Session, key: str) -> None:
        self.session = session
        inputs = {info.name: info for info in session.inputs}

        def take(names: Sequence[str]) -> TensorInfo | None:
            return next((inputs.pop(name) for name in names if name in inputs), None)

        tokens, positions, self.mask = take(TOKENS), take(POSITIONS), take(MASK)
        if inputs or tokens is None or positions is None:
            raise UnsupportedError(
                f"signature {key!r} takes {', '.join(repr(each.name) for each in session.inputs[:8])}",
                "generating can give it tokens, input_pos, a mask, and caches that are also its outputs",
            )
        self.tokens, self.positions, self.length = tokens, positions, int(np.prod(tokens.shape))
        if not self.length or np.prod(positions.shape) != self.length:
            raise UnsupportedError(f"signature {key!r} does not take one position for each token")
        if self.mask and not (self.mask.dtype.kind in "fb" and np.prod(self.mask.shape[:-1]) == self.length):
            raise UnsupportedError(
                f"signature {key!r} does not take a float or bool mask with a row for each token"
            )

    def run(self, tokens: Sequence[int], start: int) -> list[np.ndarray]:
        """Pads with the last token at its own position, which is harmless however a cache is written."""
        places = np.minimum(np.arange(self.length), len(tokens) - 1)
        positions = places + start
        feed = [(self.tokens, np.asarray(tokens)[places]), (self.positions, positions)]
        if self.mask:
            seen = np.arange(self.mask.shape[-1]) <= positions[:, None]
            feed.append((self.mask, seen if self.mask.dtype.kind == "b" else np.where(seen, 0, -np.inf)))
        return self.session.run(
            {info.name: array.astype(info.dtype).reshape(info.shape) for info, array in feed}
        )


class Decoder:
    """One sequence of tokens. `model` and `options` are as for `Session`."""

    def __init__(self, model: Any, **options: Any) -> None:
        try:
            self.session = session = Session(model, signature="decode", carry=True, **options)
        except ConfigError:
            with Session(model, **options) as plain:
                if "decode" not in plain.signatures:
                    raise UnsupportedError(
                        "the model has no signature 'decode'", "export it with prefill and decode signatures"
                    ) from None
            raise
        self._decode = TokenSignature(session, "decode")
        outputs = {info.name: (at, info) for at, info in enumerate(session.outputs)}
        if self._decode.length != 1 or "logits" not in outputs or outputs["logits"][1].dtype.kind != "f":
            raise UnsupportedError("signature 'decode' must take one token, and give float 'logits'")
        self._logits, logits = outputs["logits"]
        self.vocabulary_size = int(np.prod(logits.shape))
        prefills = (key for key in session.signatures if key.startswith("prefill"))
        self._entries = [
            self._decode,
            *(TokenSignature(session.with_signature(key), key) for key in prefills),
        ]
        self.capacity = self._capacity()
        self.position = 0  # How many tokens the caches hold.

    def _capacity(self) -> int:
        """As many as the mask has columns, or as the operators that take the position allow."""
        decode = self._decode
        if decode.mask:
            return decode.mask.shape[-1]
        bounds = self.session.input_ranges()[self.session.inputs.index(decode.positions)]
        if bounds is None or np.min(bounds[1]) < 1:
            raise UnsupportedError("the model has no mask, and does not show how many tokens its caches hold")
        return int(np.min(bounds[1])) + 1

    def _chunks(self, count: int) -> list[tuple[TokenSignature, int]]:
        """The cheapest runs that take so many tokens, with each one's share. The last is `decode`'s."""
        chunks, position, left = [], self.position, count - 1
        while left:
            fitting = (each for each in self._entries if position + each.length <= self.capacity)
            entry = min(fitting, key=lambda each: ceil_div(left, each.length) * (each.length + WEIGHTS_COST))
            chunks.append((entry, taken := min(left, entry.length)))
            position, left = position + taken, left - taken
        return [*chunks, (self._decode, 1)]

    def _check(self, tokens: Sequence[int]) -> None:
        if not len(tokens):
            raise InputError("the prompt has no tokens")
        if len(tokens) > (room := self.capacity - self.position):
            raise InputError(
                f"the prompt has {len(tokens):,} tokens, and the model has room for {room:,}",
                "shorten it, or export the model with a longer cache",
            )
        if not 0 <= min(tokens) <= max(tokens) < self.vocabulary_size:
            raise InputError(
                f"the model knows {self.vocabulary_size:,} tokens, not {min(tokens)} to {max(tokens)}",
                "use the tokenizer that it was trained with",
            )

    def prepare(self, tokens: Sequence[int]) -> None:
        """Compiles the signatures that `feed` would use for these."""
        self._check(tokens)
        for entry in dict(self._chunks(len(tokens))):
            entry.session.prepare()

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        """Appends tokens to the sequence, and gives the logits of the next one."""
        self._check(tokens)
        first = self.position
        for entry, count in self._chunks(len(tokens)):
            outputs = entry.run(tokens[self.position - first :][:count], self.position)
            self.position += count
        return outputs[self._logits].ravel()

    def reset(self) -> None:
        self.session.reset()
        self.position = 0

    def close(self) -> None:
        for entry in self._entries:
            entry.session.close()
