"""Reads a model's tokenizer and chat format: from its bundle, or from a checkpoint's files."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from neurun.errors import ConfigError, LimitError, ModelError, needing_extra
from neurun.frontend import bundle
from neurun.frontend.stored import Contents, OnDisk
from neurun.generation.chat import Affixes, ChatFormat
from neurun.generation.tokenizers import HuggingFaceTokenizer, SentencePieceTokenizer, Tokenizer

MAX_BYTES = 256 << 20  # Of a tokenizer, or of metadata.
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")
SPECIAL_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token")

Spelled = str | int
"""A token, or text that may be one."""


def _read(contents: Contents) -> bytes:
    if contents.size > MAX_BYTES:
        raise LimitError(
            f"a tokenizer or its metadata has {contents.size:,} bytes", f"the limit is {MAX_BYTES:,}"
        )
    return bytes(contents.read())


def _with_ends(
    tokenizer: Tokenizer, start: Iterable[Spelled], stops: Iterable[Spelled], **fields: Any
) -> ChatFormat:
    def tokens(spelled: Spelled) -> list[int]:
        token = tokenizer.token(spelled) if isinstance(spelled, str) else spelled
        if token is not None and not 0 <= token < tokenizer.size:
            raise ModelError(f"the metadata names token {token}, and the tokenizer has {tokenizer.size:,}")
        return tokenizer.encode(str(spelled)) if token is None else [token]

    first = [token for each in start for token in tokens(each)]
    ends = {each: tokens(each) for each in stops if each != ""}
    single = [each[0] for each in ends.values() if len(each) == 1]
    texts = [str(spelled) for spelled, each in ends.items() if len(each) > 1]
    names = {
        name: tokenizer.piece(each[0]) for name, each in (("bos_token", first), ("eos_token", single)) if each
    }
    return ChatFormat(tokenizer, first, single, texts, names=names)._replace(**fields)


def of_checkpoint(path: str) -> ChatFormat:
    """`path` is a tokenizer's file or its folder. The files of transformers beside it say the rest."""
    if os.path.isdir(path):
        found = [each for name in TOKENIZER_FILES if os.path.exists(each := os.path.join(path, name))]
        if not found:
            raise ModelError(f"{path} has no {' or '.join(TOKENIZER_FILES)}")
        path = found[0]
    data = _read(OnDisk(path))
    tokenizer = HuggingFaceTokenizer(data) if path.lower().endswith(".json") else SentencePieceTokenizer(data)

    def beside(name: str, default: bytes) -> bytes:
        other = os.path.join(os.path.dirname(path), name)
        return _read(OnDisk(other)) if os.path.exists(other) else default

    start, stops = tokenizer.ends()
    try:
        config, generation = (
            json.loads(beside(f"{name}_config.json", b"{}")) for name in ("tokenizer", "generation")
        )
        given = {name: each for name in SPECIAL_NAMES if (each := config.get(name))}
        names = {
            name: str(each["content"] if isinstance(each, dict) else each) for name, each in given.items()
        }
        template = beside("chat_template.jinja", b"").decode() or config.get("chat_template") or ""
        if not isinstance(template, str):
            template = str({each["name"]: each["template"] for each in template}["default"])
        ends = generation.get("eos_token_id")
        listed = [int(each) for each in (ends if isinstance(ends, list) else [ends]) if each is not None]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
        raise ModelError(
            f"the settings beside {path} cannot be read: {type(error).__name__}: {error}"
        ) from error
    spelled: list[Spelled] = [*stops, *listed, names.get("eos_token", "")]
    return _with_ends(tokenizer, start, spelled, template=template, template_starts=True, names=names)


def of_bundle(parts: Mapping[str, Contents]) -> ChatFormat:
    if bundle.SENTENCEPIECE not in parts and bundle.HF_TOKENIZER not in parts:
        raise ConfigError("the model comes with no tokenizer", "name one with --tokenizer (tokenizer=...)")
    with needing_extra("llm", "reading a bundle's metadata"):
        from google.protobuf.message import DecodeError
    try:
        if bundle.TASK_METADATA in parts:
            return _of_task(parts)
        return _of_litertlm(parts)
    except (DecodeError, zlib.error, UnicodeDecodeError, TypeError) as error:
        raise ModelError(f"the bundle's tokenizer or metadata is damaged: {error}") from error


def _of_litertlm(parts: Mapping[str, Contents]) -> ChatFormat:
    with needing_extra("llm", "reading a bundle's metadata"):
        from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

    tokenizer: Tokenizer
    if packed := parts.get(bundle.HF_TOKENIZER):  # Its first eight bytes give the size.
        tokenizer = HuggingFaceTokenizer(zlib.decompressobj().decompress(_read(packed)[8:], MAX_BYTES))
    else:
        tokenizer = SentencePieceTokenizer(_read(parts[bundle.SENTENCEPIECE]))
    if bundle.LLM_METADATA not in parts:
        return _with_ends(tokenizer, *tokenizer.ends())
    metadata = LlmMetadata.FromString(_read(parts[bundle.LLM_METADATA]))
    start, roles = metadata.start_token, metadata.prompt_templates

    def stop(union: Any) -> Spelled:
        tokens = list(union.token_ids.ids)
        if len(tokens) == 1:
            return tokens[0]
        return tokenizer.decode([each for each in tokens if 0 <= each < tokenizer.size]) or union.token_str

    return _with_ends(
        tokenizer,
        start.token_ids.ids or [start.token_str],
        map(stop, metadata.stop_tokens),
        template=metadata.jinja_prompt_template,
        user=Affixes(roles.user.prefix, roles.user.suffix + roles.model.prefix),
        system=Affixes(roles.system.prefix, roles.system.suffix),
    )


class ProtoFields:
    """A message by its fields' numbers. Only MediaPipe itself, which is large, has this one's schema."""

    def __init__(self, data: bytes) -> None:
        from google.protobuf.empty_pb2 import Empty
        from google.protobuf.unknown_fields import UnknownFieldSet

        self._fields = [(each.field_number, each.data) for each in UnknownFieldSet(Empty.FromString(data))]

    def values(self, number: int) -> list[Any]:
        return [data for each, data in self._fields if each == number]

    def texts(self, number: int) -> list[str]:
        return [str(each, "utf-8") for each in self.values(number)]

    def text(self, number: int) -> str:
        return "".join(self.texts(number)[-1:])

    def message(self, number: int) -> ProtoFields:
        return ProtoFields(b"".join(self.values(number)))


def _of_task(parts: Mapping[str, Contents]) -> ChatFormat:
    """The numbers are those of MediaPipe's llm_params.proto and prompt_template.proto."""
    fields = ProtoFields(_read(parts[bundle.TASK_METADATA]))
    spells_bytes = any(each in (1, b"\1") for each in fields.values(7))
    tokenizer = SentencePieceTokenizer(_read(parts[bundle.SENTENCEPIECE]), spells_bytes)
    templates = [fields.message(8), *map(fields.message(17).message, (1, 2, 3))]
    older, user, model, system = (Affixes(each.text(2), each.text(3)) for each in templates)
    turn = Affixes(user.prefix, user.suffix + model.prefix) if any(user) else older
    turn = turn._replace(prefix=templates[0].text(1) + turn.prefix)
    return _with_ends(
        tokenizer, fields.values(4) or fields.texts(6), fields.texts(5), user=turn, system=system
    )
