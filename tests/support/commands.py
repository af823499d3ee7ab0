"""Drives the installed commands, and makes the files that they read."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import h5py
import numpy as np
import pytest

from benchmarks.arm import machine
from neurun.frontend.circle import write_model
from neurun.ir.graph import Model
from neurun.ir.tensor import BOOL
from neurun.ops.base.operator import Operator
from neurun.ops.table import OPERATORS
from nnpackage_run.suite.building import golden_files, manifest_file, write_folder
from tests.support.models import Builder, single_op_model, tensor

SAMPLES = Path(__file__).resolve().parents[2] / "samples"
SAMPLE = SAMPLES / "eight_ops"
SAMPLE_INPUT, SAMPLE_EXPECTED = (SAMPLE / "metadata/tc" / name for name in ("input.h5", "expected.h5"))


def start(*words, **environment):
    """Starts a command, with this environment's programs first on the PATH."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    return subprocess.Popen(
        [str(word) for word in words],
        env={**os.environ, "PATH": path, **{key: str(value) for key, value in environment.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run(*words, status=0, **environment):
    """Runs a command to its end, and checks its exit status."""
    with start(*words, **environment) as process:
        try:
            out, err = process.communicate(timeout=300)
        finally:
            process.kill()
    assert "Traceback" not in err, err
    assert process.returncode == status, out + err
    return subprocess.CompletedProcess(words, status, out, err)


def error_of(*words, status=255, **environment):
    """The one error line of a command that must fail."""
    result = run(*words, status=status, **environment)
    lines = [line for line in result.stderr.splitlines() if not line.startswith("note: ")]
    assert (result.stdout, len(lines)) == ("", 1), result
    assert lines[0].startswith("error: ")
    return lines[0]


needs_arm_machine = pytest.mark.skipif(
    not machine.is_built() and not os.environ.get("CI"), reason="needs `make arm-machine`"
)


def require_tool(name):
    if shutil.which(name) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def op(name, **options):
    return OPERATORS[name](**options)


def negation(shape=(2, 3), **keywords):
    return single_op_model(op("NEG"), tensor(shape, **keywords))


def custom_model(name):
    """One operator that only a plugin can supply."""
    operator = type(name, (Operator,), {"name": name, "raw_options": b""})()
    return single_op_model(operator, tensor((2,)), output=tensor((2,)), infer=False)


def endless_loop():
    condition, body, main = Builder(), Builder(), Builder()
    value = condition.input((1,))
    loop = op("WHILE", cond_subgraph_index=1, body_subgraph_index=2)
    return Model(
        [
            main.graph(main.add(loop, main.input((1,)), output=tensor((1,)), infer=False)),
            condition.graph(condition.add(op("LESS"), value, [1e9], output=BOOL)),
            body.graph(body.add(op("NEG"), body.input((1,)))),
        ]
    )


def save_model(path, model):
    Path(path).write_bytes(write_model(model))
    return path


def save_package(path, model, inputs=None, expected=None, config=None):
    files = {**manifest_file(["m.circle"], ["a.cfg"] if config else []), "m.circle": write_model(model)}
    if config:
        files["metadata/a.cfg"] = config.encode()
    write_folder(str(path), files | (golden_files(inputs, expected) if expected else {}))
    return path


def save_h5(path, *arrays):
    with h5py.File(path, "w") as file:
        for position, array in enumerate(arrays):
            file[f"value/{position}"] = array
    return path


def load_h5(path):
    with h5py.File(path) as file:
        arrays = [np.asarray(file[f"value/{position}"]) for position in range(len(file["value"]))]
    return [array.astype(array.dtype.newbyteorder("=")) for array in arrays]
