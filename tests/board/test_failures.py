"""A bad launcher gives one error, and leaves no process, no file and no changed dump."""

import shlex
import signal

import numpy as np
import pytest

from neurun import RunError
from neurun.board import Board, BoardSession, launcher, protocol
from neurun.ir.tensor import F32
from tests.support.boards import (
    assert_nothing_is_left,
    processes_naming,
    python_launcher,
    shell_launcher,
    wait_until,
)
from tests.support.commands import endless_loop, error_of, negation, run, save_model, save_package, start
from tests.support.exports import emulator

SIZE = 100_000  # More than a pipe holds.
READY_BYTES = len(protocol.GREETING) + protocol.READY.size + protocol.CHECKSUM.size
STUBBORN = shell_launcher('trap "" TERM; (while :; do sleep 1; done) & wait')


def tampering(stream, offset, action):
    """Passes one stream on, and runs `action` on the `data` that holds this offset."""
    return python_launcher(f"""
child = subprocess.Popen(sys.argv[1:], 0, {stream}=subprocess.PIPE)
source, target = (0, child.stdin.fileno()) if child.stdin else (child.stdout.fileno(), 1)
at = {offset}
if child.stdin:
    threading.Thread(target=lambda: os._exit(child.wait())).start()
while data := bytearray(os.read(source, 4096)):
    if 0 <= at < len(data):
        {action}
    at -= len(data)
    os.write(target, data)
child.communicate()
sys.exit(child.returncode)""")


LAUNCHERS = {
    "fails": (shell_launcher("echo no route >&2; exit 7"), "'sh' failed with status 7: no route"),
    "does nothing": ("true", "ended before the model had answered"),
    "leaves a child": (shell_launcher("(while :; do sleep 1; done) & exit 1"), "failed with status 1"),
    "withholds input": (shell_launcher('"$@" </dev/null'), "ended before the model had answered"),
    "greets": (shell_launcher('echo Welcome; exec "$@"'), "printed 'Welcome\\n"),
    "floods": (shell_launcher("yes"), "in place of the model's greeting"),
    "floods errors": (shell_launcher("yes '\033[2J' | head -c 9000000 >&2; exit 1"), "status 1: [2J / [2J"),
    "is a terminal": (tampering("stdout", 0, "data = data.replace(b'\\n', b'\\r\\n')"), "\\r\\n"),
    "dies": (tampering("stdout", SIZE, "os.kill(os.getpid(), 9)"), "was killed (Killed)"),
    "claims huge sizes": (tampering("stdout", READY_BYTES, "data[at:] = b'\\x7f' * 4000"), "sent garbage"),
    "spoils an output": (tampering("stdout", SIZE, "data[at] ^= 1"), "sent garbage"),
    "spoils an input": (tampering("stdin", SIZE, "data[at] ^= 1"), "reached the board is garbled"),
    "fails at the end": (shell_launcher('"$@"; exit 4'), "failed with status 4"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("board") / "m.circle", negation((SIZE,)))


@pytest.mark.parametrize("kind", LAUNCHERS)
def test_a_bad_launcher(kind, model, tmp_path, scratch):
    (dump := tmp_path / "out.h5").write_text("earlier")
    command, expected = LAUNCHERS[kind]
    assert expected in error_of("nnpackage_run", model, "--launcher", command, "-d", dump)
    assert dump.read_text() == "earlier"
    assert_nothing_is_left(scratch)


def test_a_processor_that_lacks_features(model):
    board = ["--target", "cortex-a76", "--launcher", shlex.join(emulator("cortex-a76", "cortex-a53"))]
    assert "this processor lacks features" in error_of("nnpackage_run", model, *board)


def test_a_launcher_that_cannot_be_executed(model, tmp_path, scratch):
    (script := tmp_path / "script").write_text("#!/no/such/shell\n")
    script.chmod(0o700)
    assert "cannot start the launcher" in error_of("nnpackage_run", model, "--launcher", script)
    assert_nothing_is_left(scratch)


def test_timeout_ends_a_launcher_that_hangs(model, scratch):
    assert "stopped after 2 s" in error_of("nnpackage_run", model, "--launcher", STUBBORN, "--timeout", 2)
    assert_nothing_is_left(scratch)


def test_a_case_that_hangs_times_out(tmp_path, scratch):
    zeros = [np.zeros(1, F32)]
    package = save_package(tmp_path / "p", endless_loop(), zeros, zeros)
    result = run("nnpkg", "test", package, "--launcher", "env", "--timeout", 2, status=255)
    assert "timed out after 2 s" in result.stdout
    assert_nothing_is_left(scratch)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_command_takes_its_launcher_along(number, model, scratch):
    with start("nnpackage_run", model, "--launcher", shell_launcher("while :; do sleep 1; done")) as process:
        wait_until(lambda: any(words.startswith(b"sh") for words in processes_naming(scratch).values()))
        process.send_signal(number)
        process.communicate()
    assert_nothing_is_left(scratch)


@pytest.mark.parametrize(
    ("limit", "script", "expected"),
    [("START_SECONDS", "sleep 600", "did not start"), ("END_SECONDS", '"$@"; sleep 600', "still ran")],
)
def test_starting_and_ending_have_limits_of_their_own(limit, script, expected, monkeypatch):
    monkeypatch.setattr(launcher, limit, 0)
    session = BoardSession(negation((1,)), Board.of("host", shell_launcher(script)))
    with pytest.raises(RunError, match=expected), session:
        session.run([[1.0]])
