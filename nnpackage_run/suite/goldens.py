"""Makes test cases that every healthy backend passes, and that a wrong one can fail."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nnpackage_run.errors import FileError
from nnpackage_run.suite.building import golden_files
from nnpackage_run.tensors.compare import default_allowance, empty_goldens
from nnpackage_run.tensors.files import TensorFile

if TYPE_CHECKING:
    from nnpackage_run.sessions import AnySession

SIGNATURE_FILE = "metadata/tc/signature"  # The key of the entry point that the case is for.
HEADROOM = 2  # Further trials do not widen a first estimate by more, unless they cross an edge.


def measured_allowances(
    path: str, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], signature: str | None
) -> dict[str, np.ndarray]:
    """By position, for the outputs that rounding can move further than the default tolerance allows."""
    from neurun.analysis import rounding_allowances

    defaults = list(map(default_allowance, outputs))
    estimate: list[np.ndarray] = []
    for estimate in rounding_allowances(path, inputs, signature=signature):
        if all((HEADROOM * each < default).all() for each, default in zip(estimate, defaults, strict=True)):
            break
    return {
        str(position): each.astype(np.float32)
        for position, each in enumerate(estimate)
        if each.shape == outputs[position].shape and (each.astype(np.float32) > defaults[position]).any()
    }


def case_files(
    session: AnySession,
    inputs: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray],
    allowances: Mapping[str, np.ndarray],
    signature: str | None,
) -> dict[str, memoryview]:
    input_names, output_names = ([info.name for info in infos] for infos in (session.inputs, session.outputs))
    expected = TensorFile("", {str(position): each for position, each in enumerate(outputs)}, {}, allowances)
    for key, reason in empty_goldens(expected).items():
        raise FileError(
            f"output {key} {output_names[int(key)]!r} cannot be a golden: {reason}",
            "use inputs that the model is meant for; nnpkg verify names the first NaN or infinity",
        )
    entry = {SIGNATURE_FILE: memoryview(signature.encode())} if signature else {}
    return golden_files(inputs, outputs, input_names, output_names, allowances) | entry
