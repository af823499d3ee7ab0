"""Starts a board's executable through a launcher, and exchanges messages with it."""

from __future__ import annotations

import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple, NoReturn

import numpy as np

from neurun.backend.cpu.named_targets import HOST, TARGETS
from neurun.board import guard
from neurun.board.protocol import CHECKSUM, GREETING, THREADS_FLAG
from neurun.errors import ConfigError, RunError

START_SECONDS = 60  # And the time to copy the executable over a slow link.
SLOW_LINK_BYTES_PER_SECOND = 100_000
END_SECONDS = 10
_POLL_SECONDS = 0.2
_KEPT_ERROR_BYTES, _SHOWN_ERROR_LINES = 600, 3
_STREAMS = "it must pass standard input and output through unchanged, and print only to standard error"


class Board(NamedTuple):
    target: str
    launcher: tuple[str, ...]

    @staticmethod
    def of(target: str | None, command: str) -> Board:
        """Splits the launcher's command as a shell would."""
        target = (target or HOST).lower()
        if target not in (HOST, *TARGETS):
            raise ConfigError(f"there is no target {target!r}", f"choose from {', '.join([HOST, *TARGETS])}")
        try:
            words = shlex.split(command)
        except ValueError as error:
            raise ConfigError(f"cannot split the launcher {command!r}: {error}", "check its quotes") from None
        if not words or shutil.which(words[0]) is None:
            raise ConfigError(
                f"cannot find the launcher {''.join(words[:1])!r}",
                "name an executable file, or one on the PATH",
            )
        return Board(target, tuple(words))


class Link:
    """A running executable. After any error it has been stopped."""

    def __init__(self, launcher: Sequence[str], executable: Sequence[np.ndarray], threads: int) -> None:
        self._name, self._errors = f"the launcher {launcher[0]!r}", b""
        self._resources = ExitStack()
        try:
            self._start(launcher, executable, threads)
            size = sum(piece.size for piece in executable)
            self._await_greeting(START_SECONDS + size / SLOW_LINK_BYTES_PER_SECOND)
        except BaseException:
            self.stop()
            raise

    def _start(self, launcher: Sequence[str], executable: Sequence[np.ndarray], threads: int) -> None:
        folder = tempfile.mkdtemp(prefix="neurun-")
        words = [sys.executable, "-I", "-S", guard.__file__, folder]
        keeper = subprocess.Popen(words, bufsize=0, stdin=subprocess.PIPE, start_new_session=True)
        self._resources.enter_context(keeper)
        assert keeper.stdin
        path = os.path.join(folder, "model_run")
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o700), "wb") as file:
                file.writelines(piece.data for piece in executable)
        except OSError as error:
            raise RunError(f"cannot write {path}: {error.strerror}", "set TMPDIR to another folder") from None
        pipe, to_keeper = subprocess.PIPE, keeper.stdin.fileno()
        try:
            process = subprocess.Popen(
                [*launcher, path, f"{THREADS_FLAG}{threads}"],
                bufsize=0,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                start_new_session=True,
                # The child names itself, since this process may be killed before it could.
                preexec_fn=lambda: os.write(to_keeper, b"%d" % os.getpid()),
            )
        except OSError as error:
            raise RunError(f"cannot start {self._name}: {error.strerror}", "check its #! line") from None
        self._process = self._resources.enter_context(process)
        self._resources.callback(keeper.stdin.close)
        assert process.stdin and process.stdout and process.stderr
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr
        os.set_blocking(self._stdin.fileno(), False)
        self._open = {self._stdout.fileno(), self._stderr.fileno()}

    def _await_greeting(self, seconds: float) -> None:
        received, deadline = b"", time.monotonic() + seconds
        while received != GREETING:
            if not self._wait(deadline):
                self.fail(f"did not start the model in {seconds:.0f} s", "check that the board is reachable")
            received += self._read(len(GREETING) - len(received))
            if not GREETING.startswith(received):
                if self._wait(time.monotonic()):
                    received += os.read(self._stdout.fileno(), 50)
                self.fail(f"printed {received.decode(errors='replace')!r} in place of the model's greeting")

    def send(self, message: bytes) -> None:
        for part in (message, CHECKSUM.pack(zlib.adler32(message))):
            rest = memoryview(part)
            while rest:
                if self._wait(writing=True):  # Nothing is due while a request is under way.
                    self._read(1)
                    self.fail("sent garbage")
                try:
                    with suppress(BlockingIOError):
                        rest = rest[os.write(self._stdin.fileno(), rest) :]
                except BrokenPipeError:
                    self._ended()

    def receive(self, size: int) -> bytearray:
        message = bytearray()
        while missing := size + CHECKSUM.size - len(message):
            self._wait()
            message += self._read(min(missing, 1 << 20))
        (checksum,) = CHECKSUM.unpack_from(message, size)
        del message[size:]
        if zlib.adler32(message) != checksum:
            self.fail("sent garbage")
        return message

    def _read(self, most: int) -> bytes:
        return os.read(self._stdout.fileno(), most) or self._ended()

    def _wait(self, deadline: float = float("inf"), writing: bool = False) -> bool:
        """Whether there is output, before the deadline or before there is room to write."""
        while True:
            has_ended = self._process.poll() is not None  # Its children may keep the pipes open.
            seconds = 0 if has_ended else min(deadline - time.monotonic(), _POLL_SECONDS)
            ready = self._poll(seconds, writing)
            if self._stdout.fileno() in ready:
                return True
            if has_ended:
                self._ended()
            if (writing and self._stdin.fileno() in ready) or time.monotonic() >= deadline:
                return False

    def _poll(self, seconds: float, writing: bool = False) -> set[int]:
        """The pipes that are ready. It keeps the end of standard error, which must never fill up."""
        poller = select.poll()
        for descriptor in self._open:
            poller.register(descriptor, select.POLLIN)
        if writing:
            poller.register(self._stdin, select.POLLOUT)
        ready = {descriptor for descriptor, _ in poller.poll(max(seconds, 0) * 1000)}
        if self._stderr.fileno() in ready:
            self._errors = (self._errors + self._drain(self._stderr.fileno()))[-_KEPT_ERROR_BYTES:]
        return ready

    def _drain(self, descriptor: int) -> bytes:
        if not (data := os.read(descriptor, 1 << 16)):
            self._open.discard(descriptor)
        return data

    def _exit_status(self) -> int | None:
        """Closes its input, which ends the executable. None if the launcher does not follow."""
        self._stdin.close()
        deadline, status = time.monotonic() + END_SECONDS, None
        while status is None and time.monotonic() < deadline:
            status = self._process.poll()
            if self._stdout.fileno() in self._poll(0.005 if status is None else 0):
                self._drain(self._stdout.fileno())
        return status

    def _ended(self) -> NoReturn:
        status = self._exit_status()
        if status:
            self._fail_with(status)
        self.fail("ended before the model had answered" if status == 0 else "closed its streams")

    def _fail_with(self, status: int) -> NoReturn:
        how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"failed with status {status}"
        self.fail(how, "" if self._errors.strip() else "check it, and that --target fits the board")

    def fail(self, problem: str, hint: str = _STREAMS) -> NoReturn:
        self.stop()
        printable = (
            "".join(filter(str.isprintable, line)).strip()
            for line in self._errors.decode(errors="replace").splitlines()
        )
        lines = [line.removeprefix("error: ") for line in printable if line][-_SHOWN_ERROR_LINES:]
        raise RunError(f"{self._name} {problem}{': ' if lines else ''}{' / '.join(lines)}", hint)

    def finish(self) -> None:
        """Lets the launcher end by itself, and checks that it succeeded."""
        if (status := self._exit_status()) is None:
            self.fail(f"still ran {END_SECONDS} s after the model", "it must end when its input does")
        if status:
            self._fail_with(status)
        self.stop()

    def stop(self) -> None:
        self._resources.close()
