import json

import numpy as np
import pytest

from neurun import ConfigError, InputError, ModelError, Session, UnsupportedError, open_package
from neurun.frontend.circle import write_model
from neurun.generation import Decoder, Generator, formats
from neurun.generation.tokenizers import HuggingFaceTokenizer, SentencePieceTokenizer, TextStream
from tests.support.commands import negation
from tests.support.language import (
    CAPACITY,
    END,
    START,
    TEMPLATE,
    TURN,
    language_model,
    litert_tokens,
    proto,
    save_litertlm,
    save_task,
    sentencepiece_model,
    tokenizer_json,
)
from tests.support.opencl import opencl_backend


def checkpoint(folder, **config):
    (folder / "tokenizer.json").write_text(tokenizer_json())
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "<s>"}} | config))
    return folder


@pytest.mark.parametrize(("masked", "backend"), [(True, "cpu"), (False, "cpu"), (True, "opencl")])
def test_prompts_of_any_length_give_litert_s_logits(masked, backend):
    if backend == "opencl":
        opencl_backend()
    model, rng = language_model(masked), np.random.default_rng(0)
    decoder = Decoder(model, backend=backend, strict=True)
    assert decoder.capacity == CAPACITY
    for length in (1, 2, 4, 5, 6, 16, 17, 18, 33, 39, 43, CAPACITY):
        prompt = rng.integers(0, 256, length).tolist()
        for cut in {0, length // 3}:
            decoder.reset()
            logits = [decoder.feed(part) for part in (prompt[:cut], prompt[cut:]) if part][-1]
            np.testing.assert_allclose(logits, litert_tokens(model, prompt, 1)[1], atol=2e-3)
    with pytest.raises(InputError, match="room"):
        decoder.feed([1])


def test_it_stops_at_an_end_token_a_text_a_count_or_a_full_cache(tmp_path):
    model, prompt = language_model(), [START, *b"u:hi", TURN]
    expected, _ = litert_tokens(model, prompt, CAPACITY - len(prompt) + 1)
    generator = Generator(model, checkpoint(tmp_path, chat_template=TEMPLATE))
    parts = []
    whole = generator.generate("hi", on_text=parts.append)
    assert (whole.prompt_tokens, whole.tokens, whole.ending) == (prompt, expected, "cache full")
    assert "".join(parts) == whole.text and len(set(parts)) > 10
    assert generator.generate("hi", max_tokens=3)[1:4] == (expected[:3], prompt, "max tokens")
    stop = next(each for each in whole.text[2:] if each.isascii())
    assert generator.generate("hi", stop=[stop])[0:4:3] == (whole.text.split(stop)[0], "stop text")

    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, expected[5]]}))
    ended = Generator(model, tmp_path / "tokenizer.json").generate("hi")
    assert (ended.tokens, ended.ending) == (expected[: expected.index(expected[5]) + 1], "end token")
    with pytest.raises(InputError, match="104 tokens"):
        generator.generate("x" * 100)


def test_sampling_follows_the_softmax_and_the_seed(tmp_path):
    generator = Generator(language_model(), checkpoint(tmp_path))
    first, again, other = (generator.generate("a", temperature=3, seed=seed).tokens for seed in (1, 1, 2))
    assert first == again != other
    shares = np.exp(litert_tokens(language_model(), b"a", 1)[1] / 2)
    drawn = [generator.generate("a", temperature=2, seed=seed, max_tokens=1).tokens[0] for seed in range(600)]
    assert np.abs(np.bincount(drawn, minlength=len(shares)) / 600 - shares / shares.sum()).max() < 0.05


def test_text_streams_in_whole_characters_and_never_shows_a_stop():
    stream = TextStream(HuggingFaceTokenizer(tokenizer_json().encode()), list("日本".encode()), ["abc"])
    assert [stream.add(byte) for byte in "日abxabc".encode()] == ["", "", "日", "", "", "abx", "", "", ""]
    assert stream.stopped and stream.rest() == ""


def test_a_litertlm_gives_its_tokenizer_template_and_ends(tmp_path):
    ends = f'start_token {{ token_str: "<s>" }} stop_tokens {{ token_ids {{ ids: {END} }} }}'
    ends += ' stop_tokens { token_str: "<turn>" } stop_tokens { token_str: "bye" }'
    roles = 'user { prefix: "u:" suffix: "<turn>" } system { prefix: "s:" suffix: "<turn>" }'
    for chat in (f'jinja_prompt_template: "{TEMPLATE}"', f"prompt_templates {{ {roles} }}"):
        path = save_litertlm(tmp_path, language_model(), f"{ends} {chat}")
        found = formats.of_bundle(Session(path).package.bundle)
        assert (found.stop_tokens, found.stop_texts) == ([END, TURN], ["bye"])
        assert found.tokens("hi", system="x") == [START, *b"s:x", TURN, *b"u:hi", TURN]
        assert found.tokens("hi", raw=True) == [START, *b"hi"]


def test_a_task_gives_litert_s_tokens(tmp_path):
    import sentencepiece

    pieces = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    metadata = proto((6, b"<s>"), (5, b"</s>"), (8, proto((2, b"user "), (3, b"</s>model"))))
    result = Generator(save_task(tmp_path / "m.task", language_model(False), metadata)).generate(
        "the fox", max_tokens=9
    )
    assert result.prompt_tokens == [1, *pieces.encode("user the fox"), 2, *pieces.encode("model")]
    assert result.tokens == litert_tokens(language_model(False), result.prompt_tokens, 9, 40)[0]
    assert result.text == pieces.decode(result.tokens)

    spelling = SentencePieceTokenizer(sentencepiece_model(), spells_bytes=True)
    assert spelling.encode("a é") == pieces.encode("aĠÃ©")
    assert spelling.decode(spelling.encode("a é")) == "a é"


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("{{ cycler.__init__.__globals__.os.getpid() }}", "unsafe"),
        ("{{ 'x' * 10 ** 10 }}", "MemoryError"),
        ("{{ 'x' * 10 ** 7 }}", "characters"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran for over"),
        ("{{ raise_exception('no system role') }}", "no system role"),
    ],
)
def test_a_template_is_not_trusted(tmp_path, template, problem):
    with pytest.raises(ModelError, match=f"chat template failed.*{problem}"):
        formats.of_checkpoint(str(checkpoint(tmp_path, chat_template=template))).tokens("hi")


def test_a_damaged_bundle_is_a_model_error(tmp_path):
    rng, path = np.random.default_rng(0), save_litertlm(tmp_path, language_model(), "max_num_tokens: 44")
    for data in (path.read_bytes(), save_task(path, language_model(), proto((5, b"</s>"))).read_bytes()):
        refused = 0
        for trial in range(120):
            damaged = np.frombuffer(data, np.uint8).copy()
            places = rng.integers(8, 500, 4) if data.startswith(b"LITERT") else -rng.integers(1, 300, 4)
            damaged[places] = rng.integers(0, 256, 4)
            path.write_bytes(damaged[: rng.integers(8, len(data)) if trial < 10 else None])
            try:
                formats.of_bundle(open_package(path).bundle)
            except (ModelError, ConfigError):
                refused += 1
        assert refused > 10


def test_refusals(tmp_path):
    with pytest.raises(UnsupportedError, match="no signature 'decode'"):
        Generator(write_model(negation()))
    with pytest.raises(ConfigError, match="--tokenizer"):
        Generator(language_model())
    (tmp_path / "t.model").write_bytes(b"\x0a\x05junk")
    with pytest.raises(ModelError, match="neither"):
        Generator(language_model(), tmp_path / "t.model")
    with pytest.raises(InputError, match="knows 259 tokens"):
        Decoder(language_model()).feed([259])
