"""Finds the parts of a language model's bundle: LiteRT-LM's `.litertlm`, or MediaPipe's `.task`."""

from __future__ import annotations

import struct

from neurun.errors import ModelError, UnsupportedError, needing_extra
from neurun.frontend.archive import Zip
from neurun.frontend.stored import Contents, OnDisk

# A .task has the first three, and a .litertlm any but the third.
MODEL, SENTENCEPIECE, TASK_METADATA = "TF_LITE_PREFILL_DECODE", "TOKENIZER_MODEL", "METADATA"
HF_TOKENIZER, LLM_METADATA = "HF_Tokenizer_Zlib", "LlmMetadataProto"

_PREAMBLE = struct.Struct("<8sI12xQ")  # The magic, the major version, and where the header ends.
_MAX_HEADER_BYTES = 1 << 20


def task_parts(archive: Zip, file: OnDisk) -> dict[str, Contents]:
    """Empty if the zip is something else."""
    if not archive.holds(MODEL):
        return {}
    return {
        name: archive.part(name, file)
        for name in (MODEL, SENTENCEPIECE, TASK_METADATA)
        if archive.holds(name)
    }


def litertlm_parts(path: str, file: OnDisk) -> dict[str, Contents]:
    with needing_extra("llm", "reading a .litertlm file"):
        from litert_lm_builder import litertlm_core, litertlm_peek
        from litert_lm_builder import litertlm_header_schema_py_generated as schema

    _, major, end = _PREAMBLE.unpack(file.part(0, _PREAMBLE.size).read())
    if major != litertlm_core.LITERTLM_MAJOR_VERSION:
        raise UnsupportedError(f"{path} is of version {major} of its format", "upgrade litert-lm-builder")
    header = bytes(file.part(_PREAMBLE.size, min(end - _PREAMBLE.size, _MAX_HEADER_BYTES)).read())
    kinds = schema.AnySectionDataType
    names = {
        kinds.TFLiteModel: MODEL,
        kinds.SP_Tokenizer: SENTENCEPIECE,
        kinds.HF_Tokenizer_Zlib: HF_TOKENIZER,
        kinds.LlmMetadataProto: LLM_METADATA,
    }
    parts: dict[str, Contents] = {}
    try:
        sections = schema.LiteRTLMMetaData.GetRootAs(header).SectionMetadata()
        for section in map(sections.Objects, range(sections.ObjectsLength())):
            kind, start = section.DataType(), section.BeginOffset()
            if (litertlm_peek.get_model_type(section) or MODEL).upper() != MODEL:
                continue
            if kind == kinds.TFLiteWeights:
                raise UnsupportedError(f"{path} keeps its weights apart", "export it with them in the model")
            if kind in names:
                parts.setdefault(names[kind], file.part(start, section.EndOffset() - start))
    except (struct.error, AttributeError, IndexError, TypeError, ValueError) as error:
        raise ModelError(f"{path} has a damaged header", "copy or export it again") from error
    if MODEL not in parts:
        raise UnsupportedError(f"{path} holds no prefill and decode model")
    return parts
