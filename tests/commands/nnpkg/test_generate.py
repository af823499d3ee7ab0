import json
from pathlib import Path

from tests.support.commands import error_of, load_h5, run
from tests.support.language import START, TEMPLATE, TURN, language_model, litert_tokens, save_litertlm


def test_a_bundle_generates_litert_s_tokens_and_opens_in_the_other_commands(tmp_path):
    metadata = f'start_token {{ token_str: "<s>" }} jinja_prompt_template: "{TEMPLATE}"'
    path, prompt = save_litertlm(tmp_path, language_model(), metadata), "Name a colour, please."
    result = json.loads(run("nnpkg", "generate", path, "-p", prompt, "-n", 16, "--json", "--strict").stdout)
    assert result["prompt_tokens"] == [START, *f"u:{prompt}".encode(), TURN]
    assert result["tokens"] == litert_tokens(language_model(), result["prompt_tokens"], 16)[0]
    assert result["ending"] == "max tokens" and result["first_token_ms"] > 0 < result["tokens_per_second"]

    streamed = run("nnpkg", "generate", "m.tflite", "--tokenizer", "t.json", "--raw", "-p", "a")
    assert "1 prompt token, first token in" in streamed.stderr and "cache full" in streamed.stderr
    assert not {*streamed.stdout} & {*map(chr, range(32))} - {"\n", "\t"}
    assert "--tokenizer" in error_of("nnpkg", "generate", "m.tflite", "-p", "a")

    assert "signature decode: (tokens, input_pos, mask, kv_cache_k_0" in run("nnpkg", "inspect", path).stdout
    run("nnpackage_run", path, "--signature", "decode", "--carry", "-w", 1, "-r", 3, "-d", "out.h5")
    assert [each.shape for each in load_h5("out.h5")] == [(1, 1, 259)]
    run(
        "nnpackage_run",
        path,
        "--signature",
        "decode",
        "--carry_to",
        "kv_cache_k_0",
        "kv_cache_k_1",
        "-d",
        "out.h5",
    )
    assert len(load_h5("out.h5")) == 4


def test_a_test_case_remembers_its_signature():
    Path("m.tflite").write_bytes(language_model())
    run("nnpkg", "pack", "m.tflite", "--goldens", "--signature", "decode")
    assert len(load_h5("m/metadata/tc/expected.h5")) == 5
    run("nnpkg", "test", "m")
    assert "FAILED" in run("nnpkg", "test", "m", "--signature", "prefill_4", status=255).stdout
    Path("m/metadata/tc/input.h5").unlink()
    run("nnpkg", "test", "m", "--signature", "prefill_4", "--update")
    assert len(load_h5("m/metadata/tc/expected.h5")) == 4
    run("nnpkg", "test", "m")
