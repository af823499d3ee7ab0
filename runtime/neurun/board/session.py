"""The part of `Session` that a board can serve."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from neurun.backend.cpu.runtime.segment import kernel_spans
from neurun.board import protocol
from neurun.board.launcher import Board, Link
from neurun.board.program import BoardProgram
from neurun.board.protocol import TensorGroup, Verb
from neurun.board.settings import unfit_keys
from neurun.compiling import compiling
from neurun.config import Settings
from neurun.context import Inputs
from neurun.errors import ConfigError, ModelError, NeurunError, RangeFault, RunError
from neurun.executor import arrays
from neurun.executor.faults import raise_explained
from neurun.ir.tensor import F64, Shape
from neurun.loader import Loader, Source
from neurun.placement.choice import Choice
from neurun.plan.backend import Control, Progress
from neurun.plan.cache import Cache
from neurun.records import KernelTiming, Placed, Range, SegmentInfo, TensorInfo, Transfer

_BATCH_MS = 1000  # Between reports of progress.


class BoardSession:
    """For one thread at a time. Other shapes or an error start another executable, and so reset the state."""

    device_bytes = 0

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | Any,
        board: Board,
        *,
        signature: str | None = None,
        force_float: bool = False,
        carry: bool | Mapping[str, str] = False,
        progress: Progress | None = None,
    ) -> None:
        self._board, self._progress = board, progress
        self._program: BoardProgram | None = None
        self._link: Link | None = None
        self._options: dict[str, Any] = {"signature": signature, "force_float": force_float, "carry": carry}
        if keys := ", ".join(unfit_keys(Settings({}, {}))):
            raise ConfigError(f"a board runs only the cpu backend, with no diagnostics: {keys}", "unset that")
        with self._explained(ModelError), compiling():
            self._source = source = Source(model)
            self.package = package = source.package
            config = package.config if package else {}
            self._settings = settings = Settings({}, config, inherit_placement=False)
            choice = Choice(settings, strict=False)
            self._loader = Loader(source, settings, choice, Control(), progress=progress, **self._options)
            self._description = self._loader.description()
            ignored = list(unfit_keys(Settings({}, config)))
        host = {name: backend.identity for name, backend in choice.backends.items()}
        self._key = (source.identity(), board.target, host, settings.tuning, settings.asked_threads)
        self.notices = [*(package.notices if package else ()), *settings.notices]
        self.notices += [f"{key} in the package's config file is ignored on a board" for key in ignored]
        self.devices = {"cpu": board.target}
        self.transfers: list[Transfer] = []
        # The board's own figures, once it has run something.
        self.threads, self.load_ms, self.prepare_ms = 0, 0.0, 0.0

    @contextmanager
    def _explained(self, kind: type[NeurunError]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._abandon()  # A message may be under way.
            raise_explained(error, kind, self._program.placement if self._program else ())
            raise

    @property
    def inputs(self) -> list[TensorInfo]:
        return list((self._program or self._description).inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        return list((self._program or self._description).outputs)

    @property
    def placement(self) -> list[Placed]:
        return self._prepared().placement

    @property
    def segments(self) -> list[SegmentInfo]:
        return [each.info for each in self._prepared().segments]

    def input_ranges(self) -> list[Range | None]:
        return self._prepared().input_ranges

    def prepare(self, shapes: Sequence[Any] | Mapping[Any, Any] | None = None) -> None:
        """Compiles, or finds the executable in the cache. The launcher starts only when it is needed."""
        given = arrays.in_order(shapes or {}, self.inputs, self._description.input_positions)
        chosen = [
            info.shape if shape is None else arrays.checked_shape(shape, info)
            for shape, info in zip(given, self.inputs, strict=True)
        ]
        if self._program is None or chosen != [info.shape for info in self.inputs]:
            self.close()
            with self._explained(ModelError):
                self._program = self._cached_program(chosen)

    def _prepared(self) -> BoardProgram:
        self.prepare()
        assert self._program
        return self._program

    def _cached_program(self, shapes: list[Shape]) -> BoardProgram:
        cache = Cache(self._settings if self._source.identity() else None)
        if program := cache.load(key := ("board", self._key, self._options, shapes)):
            return program
        from neurun.board.building import build_program

        program = build_program(
            self._source, target=self._board.target, shapes=shapes, progress=self._progress, **self._options
        )
        if self._loader.driver.cacheable:
            cache.store(key, program)
        return program

    def run(self, inputs: Inputs = ()) -> list[np.ndarray]:
        return self.run_timed(inputs, 1)[0]

    def run_timed(
        self, inputs: Inputs, count: int, delay_us: int = 0, progress: Progress | None = None
    ) -> tuple[list[np.ndarray], list[float]]:
        """The last run's outputs, and each run's milliseconds by the board's clock."""
        self._feed(inputs)
        times: list[float] = []
        with self._explained(RunError):
            while left := count - len(times):
                batch = 1
                if times and delay_us > 0:
                    time.sleep(delay_us / 1e6)
                elif times:
                    batch = min(left, protocol.MOST_RUNS, math.ceil(_BATCH_MS / max(times[-1], 1e-3)))
                self._expect_done(self._request(Verb.RUN, batch))
                times += self._receive((batch,), F64).tolist()
                if progress:
                    progress(len(times), count)
            return self._read(TensorGroup.OUTPUTS, self.outputs), times

    def profile(self, inputs: Inputs = ()) -> list[KernelTiming]:
        """The segments follow one another without the gaps in which their stamps were sent."""
        self._feed(inputs)
        state, program = self.save_state(), self._prepared()
        timeline: list[KernelTiming] = []
        with self._explained(RunError):
            link, elapsed = self._request(Verb.PROFILE, 1), 0
            while 0 < (number := self._reply(link)) <= len(program.segments):
                info, tables = program.segments[number - 1]
                shape = (1 + len(tables.calls) if tables else 1, 2, 2)
                stamps = self._receive(shape, np.dtype(f"<i{program.pointer_bytes}")) @ np.array([10**9, 1])
                times, count = stamps - stamps[0, 0], len(info.kernels)
                length = int(times[0, 1])
                equal_shares = [(length * at // count, length * (at + 1) // count) for at in range(count)]
                spans = kernel_spans(tables, times[1:], count) if tables else equal_shares
                timeline += [
                    KernelTiming(name, info.backend, operators, flops, elapsed + start, elapsed + end)
                    for (name, operators, flops), (start, end) in zip(info.kernels, spans, strict=True)
                ]
                elapsed += length
            self._check(link, number)
            self._receive((1,), F64)
        self.restore_state(state)
        return timeline

    def reset(self) -> None:
        if self._link:
            with self._explained(RunError):
                self._expect_done(self._request(Verb.RESET))

    def save_state(self) -> dict[str, np.ndarray]:
        initial = self._description.state
        with self._explained(RunError):
            return dict(zip(initial, self._read(TensorGroup.STATE, list(initial.values())), strict=True))

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Takes what `save_state` gave."""
        self._write(TensorGroup.STATE, [state[key] for key in self._description.initial])

    def close(self) -> None:
        """Ends the executable, and raises if the launcher then fails."""
        link, self._link = self._link, None
        if link:
            link.finish()

    def _abandon(self) -> None:
        link, self._link = self._link, None
        if link:
            link.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._abandon() if error_type else self.close()

    def _feed(self, inputs: Inputs) -> None:
        given = arrays.in_order(inputs, self.inputs, self._description.input_positions)
        converted = list(map(arrays.convert_input, given, self.inputs))
        self.prepare([array.shape for array in converted])
        self._write(TensorGroup.INPUTS, converted)

    def _write(self, group: TensorGroup, tensors: Sequence[np.ndarray]) -> None:
        with self._explained(RunError):
            link = self._request(Verb.WRITE, group)
            for tensor in tensors:
                link.send(tensor.tobytes())
            self._expect_done(link)

    def _read(self, group: TensorGroup, types: Sequence[TensorInfo | np.ndarray]) -> list[np.ndarray]:
        self._request(Verb.READ, group)
        return [self._receive(each.shape, each.dtype) for each in types]

    def _linked(self) -> Link:
        if self._link is None:
            program = self._prepared()
            self._link = link = Link(self._board.launcher, program.executable, self._settings.asked_threads)
            threads, self.load_ms, self.prepare_ms = protocol.READY.unpack(link.receive(protocol.READY.size))
            self.threads = int(threads)
        return self._link

    def _request(self, verb: Verb, argument: int = 0) -> Link:
        (link := self._linked()).send(protocol.REQUEST.pack(verb, argument))
        return link

    def _receive(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return np.frombuffer(self._linked().receive(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    def _reply(self, link: Link) -> int:
        return protocol.REPLY.unpack(link.receive(protocol.REPLY.size))[0]

    def _expect_done(self, link: Link) -> None:
        self._check(link, self._reply(link))

    def _check(self, link: Link, reply: int) -> None:
        if reply < 0:
            raise RangeFault(~reply)
        if reply != protocol.DONE:
            link.fail("sent garbage")
