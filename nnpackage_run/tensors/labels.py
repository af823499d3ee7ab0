"""Reads the right class of each sample, and counts how often a classifier finds it."""

from __future__ import annotations

import csv
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from neurun import InputError
from nnpackage_run.errors import FileError
from nnpackage_run.tensors.data_set import TENSOR_SUFFIXES
from nnpackage_run.tensors.files import read_tensors
from nnpackage_run.terminal import counted

_FORM = "a line holds the number of a class, from 0, alone or after the sample's file name"
_PADDING = " \t\r\n,;|\"'\xa0"
_HEADING_LINES = 10
_CLASS_COLUMN = re.compile(r"(label|class|target|category)s?([ _]?(id|index|number))?", re.IGNORECASE)
_NAME_COLUMN = re.compile(r"(file|image|sample|path|name)s?([ _]?(name|path|id))?|id", re.IGNORECASE)


class Accuracy:
    def __init__(self, path: str, names: Sequence[str]) -> None:
        self._path, self._names = path, names
        self._labels = read_labels(path, names)
        self._samples = self._top_1 = self._top_5 = 0

    def add(self, scores: np.ndarray) -> None:
        """The next sample's. Of equal scores the lower class leads, as in ARG_MAX; NaN is never right."""
        if scores.dtype.kind not in "iuf" or scores.size < 2 or scores.size not in scores.shape:
            raise InputError(
                f"--labels needs a score for each class, but output 0 is {scores.dtype}{list(scores.shape)}",
                "it is for classifiers, with one image or row in each sample",
            )
        scores, label = scores.reshape(-1), self._labels[self._samples]
        if label >= scores.size:
            raise FileError(
                f"{self._path} gives {self._names[self._samples]} class {label}, "
                f"but the model has classes 0 to {scores.size - 1}",
                "count them from 0",
            )
        ahead = np.count_nonzero(~(scores[:label] < scores[label]))
        ahead += np.count_nonzero(~(scores[label + 1 :] <= scores[label]))
        valid = not np.isnan(scores[label])
        self._samples += 1
        self._top_1 += bool(valid and ahead < 1)
        self._top_5 += bool(valid and ahead < 5)

    def line(self) -> str:
        shares = (
            f"top-{k} {right / self._samples:.2%} ({right:,})"
            for k, right in ((1, self._top_1), (5, self._top_5))
        )
        return f"accuracy on {counted(self._samples, 'sample')}: {', '.join(shares)}"

    def as_json(self) -> dict[str, Any]:
        count = self._samples
        return {"samples": count, "top_1": self._top_1 / count, "top_5": self._top_5 / count}


def read_labels(path: str, names: Sequence[str]) -> list[int]:
    """The class of each of the named samples."""
    rows = _tensor_rows(path) if path.lower().endswith(TENSOR_SUFFIXES) else _text_rows(path)
    if any(name for name, _ in rows):
        return _by_name(path, rows, names)
    if len(rows) != len(names):
        raise FileError(
            f"{path} has {counted(len(rows), 'label')} for {counted(len(names), 'sample')}", _FORM
        )
    return [label for _, label in rows]


def _tensor_rows(path: str) -> list[tuple[str, int]]:
    arrays = list(read_tensors(path).arrays.values())
    if len(arrays) != 1 or arrays[0].dtype.kind not in "iu" or (arrays[0] < 0).any():
        raise FileError(f"{path} is not a list of classes", "it must hold one tensor of integers from 0")
    return [("", label) for label in arrays[0].reshape(-1).tolist()]


def _text_rows(path: str) -> list[tuple[str, int]]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = file.read().splitlines()
        fields = _named_columns(lines) or {at: _last_word_apart(line) for at, line in enumerate(lines)}
    except (UnicodeError, csv.Error) as error:
        raise FileError(f"cannot read {path}: {error}", "save it as UTF-8 text") from error
    rows = []
    for at, (name, word) in fields.items():
        if (label := _class_of(word)) is not None:
            rows.append((name, label))
        elif rows and (name or word) and not lines[at].startswith("#"):  # Above the first label, a heading.
            raise FileError(f"{path}, line {at + 1}: {word[:40]!r} is not a class", _FORM)
    return rows


def _last_word_apart(line: str) -> tuple[str, str]:
    line = line.strip(_PADDING)
    word = re.split(f"[{_PADDING}]", line)[-1]
    return line.removesuffix(word).strip(_PADDING), word


def _named_columns(lines: list[str]) -> dict[int, tuple[str, str]]:
    """By line, the name and the class, if this is a table with a heading that says which they are."""
    for (start, line), delimiter in product(enumerate(lines[:_HEADING_LINES]), ",;\t|"):
        heading = [each.strip(_PADDING) for each in line.split(delimiter)]
        names, classes = (list(filter(each.fullmatch, heading)) for each in (_NAME_COLUMN, _CLASS_COLUMN))
        if len(names) == len(classes) == 1:
            rows = csv.DictReader(lines[start + 1 :], heading, restval="", delimiter=delimiter)
            fields = {}
            for row in rows:
                fields[start + rows.line_num] = row[names[0]].strip(_PADDING), row[classes[0]].strip(_PADDING)
            return fields
    return {}


def _class_of(word: str) -> int | None:
    try:
        number = float(word)  # NumPy saves 7 as 7.000e+00.
    except ValueError:
        return None
    return int(number) if number >= 0 and number.is_integer() else None


def _by_name(path: str, rows: list[tuple[str, int]], names: Sequence[str]) -> list[int]:
    """A row may spell more or less of a sample's path, and leave out its suffix."""
    whole, endings = defaultdict(set), defaultdict(set)
    for name, label in rows:
        parts = PurePosixPath(name.replace("\\", "/")).parts
        whole[parts].add(label)
        for start in range(len(parts)):
            endings[parts[start:]].add(label)
    labels, users = list[int](), dict[tuple[str, ...], str]()
    for name in names:
        spellings = PurePosixPath(name).parts, PurePosixPath(name).with_suffix("").parts
        tries = [(table, parts) for table in (whole, endings) for parts in spellings]
        tries += [(whole, parts[-1:]) for parts in spellings]
        table, key = next(((table, key) for table, key in tries if key in table), (None, ()))
        if table is None:
            raise FileError(f"{path} has no label for {name}", _FORM)
        if len(table[key]) > 1:
            raise FileError(f"{path} gives {name} several classes: {sorted(table[key])[:5]}", "keep one")
        if users.setdefault(key, name) != name:
            raise FileError(
                f"{path} has one label for both {users[key]} and {name}", "give their whole paths"
            )
        labels += table[key]
    return labels
