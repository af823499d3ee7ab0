"""Text to tokens and back, by Hugging Face's tokenizers or by SentencePiece."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import count

from neurun.errors import ModelError, needing_extra

CONTEXT_TOKENS = 4  # Enough to hold any one character.
INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # What a part of one decodes to.


class Tokenizer(ABC):
    size: int

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The text of a special token becomes that token, and none is added."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def token(self, piece: str) -> int | None:
        """The one token that is spelled so."""

    @abstractmethod
    def piece(self, token: int) -> str: ...

    @abstractmethod
    def ends(self) -> tuple[list[int], list[int]]:
        """What its own file says: the tokens that start a text, and those that end one."""


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, json: bytes) -> None:
        with needing_extra("llm", "reading a tokenizer"):
            import tokenizers
        try:
            self._own = tokenizers.Tokenizer.from_str(json.decode()).compile()
        except Exception as error:  # The library has no class of its own.
            raise ModelError(f"the tokenizer cannot be read: {error}") from error
        self.size = self._own.get_vocab_size()

    def encode(self, text: str) -> list[int]:
        return self._own.encode(text, add_special_tokens=False, padding=None, truncation=None).ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self._own.decode(tokens, skip_special_tokens=False)

    def token(self, piece: str) -> int | None:
        return self._own.token_to_id(piece)

    def piece(self, token: int) -> str:
        return self._own.id_to_token(token) or ""

    def ends(self) -> tuple[list[int], list[int]]:
        return self._own.encode("", padding=None, truncation=None).ids[:1], []


def _byte_letters() -> dict[int, int]:
    """GPT-2's visible character for each byte."""
    spare = count(256)
    return {byte: byte if chr(byte).isprintable() and byte != 32 else next(spare) for byte in range(256)}


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, proto: bytes, spells_bytes: bool = False) -> None:
        """With `spells_bytes`, its pieces are made of a letter for each byte, as GPT-2's are."""
        with needing_extra("llm", "reading a tokenizer"):
            import sentencepiece
        self._own = own = sentencepiece.SentencePieceProcessor()
        try:
            own.LoadFromSerializedProto(proto)
        except (RuntimeError, ValueError) as error:
            raise ModelError("the tokenizer is neither a tokenizer.json nor a SentencePiece model") from error
        self.size = own.vocab_size()
        # The library never finds these in text, and a chat template spells them.
        self._controls = {
            own.id_to_piece(token): token for token in range(self.size) if own.is_control(token)
        }
        spellings = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._letters = _byte_letters() if spells_bytes else {}
        self._bytes = {letter: byte for byte, letter in self._letters.items()}

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for part in self._control.split(text):
            spelled = part.encode().decode("latin-1").translate(self._letters) if self._letters else part
            tokens += [self._controls[part]] if part in self._controls else self._own.encode(spelled)
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        text = self._own.decode(list(tokens))
        if self._bytes:
            return text.translate(self._bytes).encode("latin-1", "replace").decode(errors="replace")
        return text

    def token(self, piece: str) -> int | None:
        token = self._own.piece_to_id(piece)
        return token if self._own.id_to_piece(token) == piece else None

    def piece(self, token: int) -> str:
        return self._own.id_to_piece(token)

    def ends(self) -> tuple[list[int], list[int]]:
        start, end = self._own.bos_id(), self._own.eos_id()
        return [start] if start >= 0 else [], [end] if end >= 0 else []


class TextStream:
    """Turns tokens into text as they come. It holds back part of a character, and what may start a stop."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # A token's text may depend on those before it, as a leading space does.
        tails = (list(prompt[-length:]) for length in range(1, CONTEXT_TOKENS + 1))
        self._context = next((each for each in tails if INCOMPLETE not in tokenizer.decode(each)), [])
        self._pending: list[int] = []
        self._held = ""
        self.stopped = False

    def _new_text(self) -> str:
        decode = self._tokenizer.decode
        return decode(self._context + self._pending)[len(decode(self._context)) :]

    def add(self, token: int) -> str:
        self._pending.append(token)
        if (new := self._new_text()).endswith(INCOMPLETE) or not new:
            return ""
        self._context, self._pending, text = self._pending, [], self._held + new
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]

    def rest(self) -> str:
        return self._held + self._new_text()
