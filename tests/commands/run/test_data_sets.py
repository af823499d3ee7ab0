"""Several samples, through the commands."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from tests.support.commands import error_of, load_h5, negation, op, run, save_h5, save_model
from tests.support.corpus import corpus_path
from tests.support.models import single_op_model, tensor

X = np.random.default_rng(0).standard_normal((11, 1, 8)).astype(np.float32)


@pytest.fixture
def folder():
    save_model("m.circle", negation((1, 8)))
    Path("in").mkdir()
    for number, sample in enumerate(X):
        np.save(f"in/{number}.npy", sample)
    return Path("in")


def dumped(path):
    with h5py.File(path) as file:
        return [file[f"value/{number}/0"][...] for number in range(len(file["value"]))]


def test_a_folder_runs_in_the_order_of_its_numbers_without_stray_files(folder):
    (folder / "3.npy").rename(folder / "3.NPY")
    (folder / "notes.txt").write_text("x")
    (folder / "._0.npy").write_text("x")

    result = run(
        "nnpackage_run", "m.circle", "-l", folder, "-d", "o.h5", "--dump:raw", "o", "--json", "r.json"
    )

    np.testing.assert_array_equal(dumped("o.h5"), -X)
    np.testing.assert_array_equal(np.fromfile("o.10.0", np.float32), -X[10, 0])
    assert "left out 1 file" in result.stderr
    assert len(json.loads(Path("r.json").read_text())["execute_ms"]) == len(X)


@pytest.mark.parametrize("suffix", ["h5", "npz"])
def test_dumps_of_several_samples_load_and_compare(folder, suffix):
    inputs, outputs = f"i.{suffix}", f"o.{suffix}"
    run("nnpackage_run", "m.circle", "-l", folder, "--dump_input", inputs, "-d", outputs)
    assert (
        "all 11 samples match" in run("nnpackage_run", "m.circle", "-l", inputs, "--expect", outputs).stdout
    )

    np.save(folder / "10.npy", X[10] + 1)
    text = run("nnpackage_run", "m.circle", "-l", folder, "--expect", outputs, "-d", "b.h5", status=3).stdout
    assert "sample 10.npy, output 0" in text and "1 of 11 samples DIFFER" in text
    report = json.loads(run("nnpkg", "diff", "b.h5", outputs, "--json", status=3).stdout)
    assert [each["sample"] for each in report["outputs"] if not each["matches"]] == ["10"]


def test_what_cannot_serve_every_sample_is_refused(folder):
    command = "nnpackage_run", "m.circle", "-l", folder
    assert "holds 1 sample, but in has 11" in error_of(*command, "--expect", save_h5("one.h5", -X[0]))
    assert "one tensor, not 11" in error_of(*command, "-d", "o.npy", status=1)
    assert "would overwrite" in error_of(*command, "--json", folder / "4.npy", status=1)
    assert "for images" in error_of(*command, "--mean", "3", status=1)
    (folder / "7.npy").write_text("damaged")
    assert "7.npy" in error_of(*command, "-d", "o.h5")
    assert not Path("o.h5").exists()


def test_each_sample_starts_from_the_initial_state():
    model = corpus_path("tflite/trained/trained_lstm_int8.tflite")
    run("nnpackage_run", model, "--dump_input", "in.npy", "-d", "one.h5")
    with h5py.File("in.h5", "w") as file:
        file["value/0/0"] = file["value/1/0"] = np.load("in.npy")

    run("nnpackage_run", model, "-l", "in.h5", "-d", "two.h5")

    np.testing.assert_array_equal(dumped("two.h5"), load_h5("one.h5") * 2)


def test_labels_give_top_1_and_top_5(folder):
    ranks = [0] * 6 + [1, 4, 4] + [5, 7]
    rows = [f"{number}.npy {np.argsort(X[number, 0])[rank]}\n" for number, rank in enumerate(ranks)]
    (folder / "labels.txt").write_text("".join(reversed(rows)))

    result = run("nnpackage_run", "m.circle", "-l", folder, "--labels", "in/labels.txt", "--json", "r.json")

    assert "top-1 54.55% (6), top-5 81.82% (9)" in result.stdout
    accuracy = json.loads(Path("r.json").read_text())["accuracy"]
    assert accuracy == {"samples": 11, "top_1": 6 / 11, "top_5": 9 / 11}


def test_verify_names_the_sample_with_a_finding(folder):
    assert "All 11 samples" in run("nnpkg", "verify", "m.circle", "-l", folder).stdout
    np.save(folder / "9.npy", X[9] * np.nan)
    assert "The sample is 9.npy" in run("nnpkg", "verify", "m.circle", "-l", folder, status=3).stdout


def test_images_of_any_size_calibrate_and_run():
    save_model("m.circle", single_op_model(op("ADD"), tensor((1, 3, 6, 5)), np.float32([1])))
    Path("photos/cats").mkdir(parents=True)
    Image.new("RGB", (9, 7), (255, 0, 51)).save("photos/a.png")
    Image.new("L", (30, 40), 0).save("photos/cats/b.JPG")

    options = "-l", "photos", "--mean", "0.5", "--std", "0.5,0.5,0.25", "-d", "o.h5"
    run("nnpackage_run", "m.circle", *options, "-q", "int8", "--qpath", "q.circle")

    corners = [each[0, :, 0, 0] for each in dumped("o.h5")]
    np.testing.assert_allclose(corners, [[2, 0, -0.2], [0, 0, -1]], atol=0.05)
