from pathlib import Path

import numpy as np
import pytest

from neurun import NeurunError
from nnpackage_run.tensors.labels import Accuracy, read_labels

NAMES = ["cats/a 1.jpg", "dogs/b.png"]


def labels_of(text, names=NAMES):
    Path("labels.txt").write_bytes(text.encode())
    return read_labels("labels.txt", names)


@pytest.mark.parametrize(
    "text",
    [
        "7\n0",
        "\ufeff7\r\n\r\n0\r\n",
        "label\n7.0\n0.000e+00\n",
        "label,file_name,width\n0,b.png,5\n7,a 1.jpg,6\n",
        "dogs/b.png 0\ncats/a 1.jpg 7\nother.jpg 3\n",
        'file,class\n"a 1.jpg","7"\n"b.png","0"\n',
        "Labels;;\n\nfile;class;\na 1;7;\nb;0;\n;;\n",
        "C:\\val\\cats\\a 1.jpg\t7\n./val/dogs/b.png\t0\n",
    ],
)
def test_spellings(text):
    assert labels_of(text) == [7, 0]


def test_a_numpy_file():
    np.save("labels.npy", [7, 0])
    assert read_labels("labels.npy", NAMES) == [7, 0]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("7\n", "1 label for 2 samples"),
        ("cat\ndog\n", "0 labels for 2 samples"),
        ("7\n-1\n", "line 2: '-1' is not a class"),
        ("b.png 0\n", "no label for cats/a 1.jpg"),
        ("b.png 0\nb.png 1\na 1.jpg 7", "several classes"),
    ],
)
def test_refusals(text, problem):
    with pytest.raises(NeurunError, match=problem):
        labels_of(text)


def test_a_file_name_that_two_folders_hold_is_refused():
    with pytest.raises(NeurunError, match="one label for both"):
        labels_of("1.png 0", ["cats/1.png", "dogs/1.png"])


def test_ties_and_nan_win_nothing():
    Path("labels.txt").write_text("0\n1\n5\n1\n6\n")
    accuracy = Accuracy("labels.txt", list("abcde"))
    for scores in [np.zeros((1, 6), np.int8)] * 3 + [np.full(2, np.nan)]:
        accuracy.add(scores)
    assert accuracy.as_json() == {"samples": 4, "top_1": 0.25, "top_5": 0.5}
    with pytest.raises(NeurunError, match="classes 0 to 5"):
        accuracy.add(np.zeros(6))
