"""A tiny language model in each converter's layout, its tokenizers and bundles, and LiteRT's answers."""

import io
import json
import zipfile
from functools import cache

import numpy as np

from neurun.frontend.circle import write_model
from neurun.ir.graph import Model, Signature
from neurun.ir.tensor import F32, I32
from tests.support.commands import op
from tests.support.litert import open_litert
from tests.support.models import Builder

WORDS, WIDTH, CAPACITY = 259, 16, 44
START, END, TURN = 256, 257, 258
SPECIALS = ["<s>", "</s>", "<turn>"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<turn>{% endfor %}"


def _graph(count, masked):
    """`masked` is export_hf's layout. The older one computes its mask, and has the positions first."""
    rng, b = np.random.default_rng(0), Builder()
    tokens, positions = b.input((1, count), I32, name="tokens"), b.input((count,), I32, name="input_pos")

    def weights(rows):
        return rng.standard_normal((rows, WIDTH), F32)

    def dense(x, rows=WIDTH):
        return b.add(op("FULLY_CONNECTED"), x, weights(rows) / 3, None)

    def reshaped(x, *shape):
        return b.add(op("RESHAPE"), x, shape)

    x = b.add(op("GATHER"), weights(WORDS), reshaped(tokens, count))
    x = b.add(op("ADD"), x, b.add(op("GATHER"), weights(CAPACITY), positions))
    if masked:
        mask = reshaped(b.input((1, 1, count, CAPACITY), name="mask"), count, CAPACITY)
    else:
        mask = b.add(op("GATHER"), np.triu(np.full((CAPACITY, CAPACITY), -np.inf, F32), 1), positions)
    first, outputs = b.add(op("GATHER"), positions, 0), {}

    def updated(name, rows, axis):
        shape = [1, 1, 1, 1]
        shape[axis], shape[5 - axis if masked else 3] = CAPACITY, WIDTH
        starts = b.add(op("PACK", values_count=4), *(first if at == axis else 0 for at in range(4)))
        rows = reshaped(rows, *(count if each == CAPACITY else each for each in shape))
        outputs[name] = b.add(op("DYNAMIC_UPDATE_SLICE"), b.input(shape, name=name), rows, starts)
        return reshaped(outputs[name], *(each for each in shape if each > 1))

    for layer in range(2):
        keys, values = updated(f"kv_cache_k_{layer}", dense(x), 2 if masked else 1), dense(x)
        if masked:
            values = b.add(op("TRANSPOSE"), values, [1, 0])
        values = updated(f"kv_cache_v_{layer}", values, 3 if masked else 1)
        scores = b.add(op("ADD"), b.add(op("BATCH_MATMUL", adj_y=True), dense(x), keys), mask)
        shares = b.add(op("SOFTMAX", beta=0.2), scores)
        x = b.add(op("ADD"), x, b.add(op("BATCH_MATMUL", adj_y=masked), shares, values))
    if count == 1:
        favoured = np.where(np.arange(WORDS) < 128, 0, -50).astype(F32)  # So that it writes valid text.
        outputs["logits"] = reshaped(b.add(op("ADD"), dense(x, WORDS), favoured), 1, 1, WORDS)
    inputs = {each.name: at for at, each in enumerate(b.inputs)}
    return b.graph(*outputs.values()), inputs, {name: at for at, name in enumerate(outputs)}


@cache
def language_model(masked=True):
    entries = {"prefill_16": _graph(16, masked), "prefill_4": _graph(4, masked), "decode": _graph(1, masked)}
    signatures = {key: Signature(at, *entry[1:]) for at, (key, entry) in enumerate(entries.items())}
    return write_model(Model([entry[0] for entry in entries.values()], signatures), b"TFL3")


def litert_tokens(model, prompt, count, words=WORDS):
    """The greedy continuation, and its last logits, by `decode` alone."""
    decode = open_litert(model, "builtin").get_signature_runner("decode")
    feed = {name: np.zeros(each["shape"], each["dtype"]) for name, each in decode.get_input_details().items()}
    tokens = list(prompt)
    for position in range(len(prompt) + count - 1):
        feed["tokens"][...], feed["input_pos"][...] = tokens[position], position
        if "mask" in feed:
            feed["mask"][...] = np.where(np.arange(CAPACITY) <= position, 0, -np.inf)
        outputs = decode(**feed)
        logits = outputs.pop("logits").ravel()
        feed |= outputs
        if position == len(tokens) - 1:
            tokens.append(int(logits[:words].argmax()))
    return tokens[len(prompt) :], logits


def tokenizer_json():
    """A token for each byte, and then the special ones."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [{"id": at, "content": text, **flags} for at, text in enumerate(SPECIALS, START)],
            "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
        }
    )


def save_litertlm(folder, model, metadata):
    """`metadata` is an LlmMetadata in protobuf's text format."""
    import litert_lm_builder as library

    files = {"m.tflite": model, "t.json": tokenizer_json().encode(), "m.pbtext": metadata.encode()}
    for name, data in files.items():
        (folder / name).write_bytes(data)
    builder = library.LitertLmFileBuilder()
    builder.add_system_metadata(library.Metadata("Authors", "tests", library.DType.STRING))
    builder.add_llm_metadata(str(folder / "m.pbtext")).add_hf_tokenizer(str(folder / "t.json"))
    builder.add_tflite_model(str(folder / "m.tflite"), library.TfLiteModelType.PREFILL_DECODE)
    with open(folder / "m.litertlm", "wb") as file:
        builder.build(file)
    return folder / "m.litertlm"


@cache
def sentencepiece_model():
    import sentencepiece

    sentences = ["the quick brown fox jumps over a lazy dog", "userĠmodelĠÃ©"] * 5
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=(written := io.BytesIO()),
        vocab_size=40,
        model_type="bpe",
        add_dummy_prefix=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return written.getvalue()


def proto(*fields):
    """Numbers and short strings of bytes, as a message."""
    return b"".join(bytes([number << 3 | 2, len(data)]) + data for number, data in fields)


def save_task(path, model, metadata):
    """As MediaPipe's bundler writes one: not compressed, and after zeros that align it."""
    parts = {"TF_LITE_PREFILL_DECODE": model, "TOKENIZER_MODEL": sentencepiece_model(), "METADATA": metadata}
    with open(path, "wb") as file:
        file.write(bytes(4))
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in parts.items():
                archive.writestr(name, data)
    return path
