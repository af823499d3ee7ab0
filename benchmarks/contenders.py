"""The runtimes under test, each in a process of its own that is frozen while another is timed."""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from benchmarks import worker

ONERT_PYTHON = Path(__file__).parent.parent / ".venv-onert/bin/python"
PEER_MODULES = {"litert": "ai_edge_litert", "openvino": "openvino"}


@dataclass(frozen=True)
class Contender:
    label: str
    runtime: str  # A key of `worker.LOADERS`.
    environment: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, str] = field(default_factory=dict)
    script: str = worker.__file__

    @property
    def python(self) -> str:
        return str(ONERT_PYTHON) if self.runtime == "onert" else sys.executable

    @property
    def installed(self) -> bool:
        module = PEER_MODULES.get(self.runtime)
        return bool(importlib.util.find_spec(module)) if module else os.path.exists(self.python)

    def under(self, **environment: str) -> Contender:
        return replace(self, environment={**self.environment, **environment})


NEURUN = Contender("neurun", "neurun")
LITERT = Contender("LiteRT", "litert")
OPENVINO = Contender("OpenVINO", "openvino", options={"INFERENCE_PRECISION_HINT": "f32"})
ONERT = Contender("onert", "onert")


class WorkerError(Exception):
    """A runtime could not load or run a model."""


class Worker:
    """Starts loading at once. `ready` waits for that and for the first run."""

    def __init__(self, contender: Contender, model: Path, inputs: Path, threads: int) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._outputs = Path(self._folder.name, "outputs.npz")
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [contender.python, "-P", contender.script],
                env={**os.environ, **contender.environment},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                bufsize=1,
            )
        self.note: Any = ""
        self.send(
            runtime=contender.runtime,
            options=contender.options,
            model=str(model),
            inputs=str(inputs),
            outputs=str(self._outputs),
            threads=threads,
        )

    def send(self, **request: object) -> None:
        self._process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):  # `receive` reports why it ended.
            print(json.dumps(request), file=self._process.stdin)

    def receive(self) -> Any:
        """Waits for the reply, then freezes the process so that its spinning threads take no core."""
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            status = self._process.wait()
            said = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise WorkerError(signal.strsignal(-status) if status < 0 else said)
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def ready(self) -> worker.Arrays:
        """The outputs of the first run."""
        self.note = self.receive()
        return worker.read_arrays(self._outputs)

    def time(self, seconds: float) -> float:
        """The median seconds of one run, over about this long."""
        self.send(seconds=seconds)
        return self.receive()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()
        self._folder.cleanup()
