"""The Python examples in samples/api and in the docs."""

import re
import sys

import numpy as np
import pytest

from tests.support.commands import SAMPLES, load_h5, run, save_h5
from tests.support.corpus import corpus_path
from tests.support.language import language_model, save_litertlm

PRINTED = {
    "run_model.py": r"output .*same bytes again: True\nrefused: .*input",
    "place_and_profile.py": r"CONV_2D +cpu .* ADD +reference .* us  ",
    "quantize_and_verify.py": r"\['INSTANCE_NORM'\].*: [2-9]\d\.\d dB\nno fault in [1-9]",
}
PLUGIN = SAMPLES / "api/fill_from_plugin.py"


@pytest.mark.parametrize("script", sorted({each.name for each in SAMPLES.glob("api/*.py")} - {PLUGIN.name}))
def test_sample(script):
    assert re.search(PRINTED[script], run(sys.executable, SAMPLES / "api" / script).stdout, re.DOTALL)


def test_plugin_runs_the_published_package(tmp_path):
    source, dump = save_h5(tmp_path / "in.h5", np.arange(10, dtype=np.float32)), tmp_path / "out.h5"
    run("nnpackage_run", corpus_path("packages/FillFrom"), "--plugin", PLUGIN, "-l", source, "-d", dump)
    np.testing.assert_array_equal(load_h5(dump)[0], np.float32([0, 1, 2] + [1.1] * 7))


@pytest.mark.parametrize("page", ["analysis.md", "api.md", "generating.md", "quantization.md"])
def test_examples_on_a_page(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (SAMPLES.parent / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    (tmp_path / "samples").symlink_to(SAMPLES)
    if page == "generating.md":
        save_litertlm(tmp_path, language_model(), "max_num_tokens: 44").rename(tmp_path / "model.litertlm")
    monkeypatch.chdir(tmp_path)
    for block in blocks:
        run(sys.executable, "-c", block)
