"""Signals, full disks, closed pipes and paths that must not be written."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import click
import numpy as np
import pytest

from nnpackage_run.flags import IndexedList
from tests.support.commands import (
    endless_loop,
    error_of,
    load_h5,
    negation,
    run,
    save_h5,
    save_model,
    save_package,
    start,
)

X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_an_endless_loop_within_a_second(number):
    save_model("m.circle", endless_loop())
    Path("out.h5").write_text("yesterday")
    with start("nnpackage_run", "m.circle", "--dump", "out.h5", OP_BACKEND_ALLOPS="cpu") as process:
        try:
            assert process.stderr.readline().startswith("note: ")  # Printed between PREPARE and the run.
            time.sleep(0.2)
            process.send_signal(number)

            assert process.wait(timeout=1) == -number
        finally:
            process.kill()
        assert process.stderr.read().endswith(f"stopped by {number.name}\n")
    assert Path("out.h5").read_text() == "yesterday"
    assert sorted(os.listdir()) == ["m.circle", "out.h5"]


def test_timeout_stops_an_endless_loop():
    save_model("m.circle", endless_loop())
    began = time.monotonic()

    assert "--timeout" in error_of("nnpackage_run", "m.circle", "--timeout", 1, "--dump", "out.h5")
    assert 1 < time.monotonic() - began < 5
    assert os.listdir() == ["m.circle"]


@pytest.mark.parametrize("dump", ["absent/out.h5", ".", "new/", "m.circle/out.h5"])
def test_an_unwritable_dump_is_reported_before_the_run(dump):
    save_model("m.circle", endless_loop())

    assert "cannot write" in error_of("nnpackage_run", "m.circle", "--dump", dump, status=1)


@pytest.mark.parametrize(
    "words",
    [
        "--dump p/m.circle",
        "--dump p/metadata/MANIFEST",
        "--json p/metadata/a.cfg",
        "--load in.h5 --dump ./in.h5",
        "--load in.h5 --dump_input soft",
        "--expect in.h5 --dump hard",
        "--load:raw raw --dump:raw raw",
        "--dump same --dump_tensors same",
    ],
)
def test_a_dump_never_overwrites_what_is_read(words):
    save_package("p", negation(), config="A=1")
    os.symlink(save_h5("in.h5", X), "soft")
    os.link("in.h5", "hard")
    X.tofile("raw.0")

    def snapshot():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = snapshot()
    assert "would" in error_of("nnpackage_run", "p", *words.split(), status=1)
    assert snapshot() == before


def test_a_full_disk_leaves_the_old_dump_whole():
    save_model("m.circle", negation((100_000,)))
    Path("out.h5").write_text("yesterday")

    assert "cannot write out.h5" in error_of("bash", "-c", "ulimit -f 100; nnpackage_run m.circle -d out.h5")
    assert Path("out.h5").read_text() == "yesterday"
    assert sorted(os.listdir()) == ["m.circle", "out.h5"]


def test_a_shape_past_the_memory_cap_is_refused():
    save_model("m.circle", negation())
    command = "ulimit -v 1048576; nnpackage_run m.circle --shape_run '[0, [20000, 20000]]'"

    assert "can have 1,024 MiB" in error_of("bash", "-c", command)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_during_a_dump_leaves_the_old_one_whole(number):
    save_model("m.circle", negation())
    Path("out.h5").write_text("yesterday")
    # The mode is copied once the new contents are written, and before they take the name.
    Path("kill.py").write_text(
        f"import os, time\nos.chmod = lambda *_: (os.kill(os.getpid(), {number:d}), time.sleep(30))"
    )

    run("nnpackage_run", "m.circle", "--plugin", "kill.py", "--dump", "out.h5", status=-number)

    assert Path("out.h5").read_text() == "yesterday"
    assert number == signal.SIGKILL or not list(Path().glob(".*"))


def test_a_dump_keeps_the_mode_the_link_and_the_pipe_that_it_is_given():
    save_model("m.circle", negation())
    Path("real.h5").touch(0o600)
    os.symlink("real.h5", "link.h5")
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)

    run("nnpackage_run", "m.circle", "--dump", "link.h5", "--json", "pipe")

    assert (os.readlink("link.h5"), os.stat("real.h5").st_mode & 0o777) == ("real.h5", 0o600)
    assert load_h5("real.h5")[0].shape == (2, 3)
    assert b"execute_ms" in os.read(reader, 10_000)
    os.close(reader)


@pytest.mark.parametrize("words", ["nnpackage_run m.circle -v 1 -r 999 -d out.h5", "nnpkg inspect m.circle"])
def test_a_closed_pipe_ends_quietly(words):
    save_model("m.circle", negation())

    with start(*words.split()) as process:
        process.stdout.close()

        assert (process.stderr.read(), process.wait()) == ("", 128 + signal.SIGPIPE)
    assert Path("out.h5").exists() == ("out.h5" in words)


def test_hostile_names_stay_text_on_the_terminal():
    model = negation(name="\x1b[2J\nforged\u202e")
    model.graphs[0].outputs[0].name = "\x1b]0;title\x07"
    save_model("m.circle", model)
    save_h5("in.h5", X)

    shown = run("nnpkg", "inspect", "m.circle").stdout
    shown += run("nnpackage_run", "m.circle", "--expect", "in.h5", "--plan", status=3).stdout
    shown += error_of("nnpackage_run", "absent\x1b[2J", status=1)

    assert shown.replace("\n", "").isprintable()
    assert r"\x1b[2J\nforged\u202e" in shown


def test_a_bar_appears_on_a_terminal_for_long_work_only():
    save_model("m.circle", negation())
    run("nnpackage_run", "m.circle")
    on_terminal = (
        "import os, pty, sys, termios\n"
        "pid, terminal = pty.fork()\n"
        "if pid == 0:\n"
        "    termios.tcsetwinsize(2, (24, 80))\n"
        "    os.execvp(sys.argv[1], sys.argv[1:])\n"
        "os.dup2(terminal, 0)\n"
        "os.system('cat')"
    )
    long = ("nnpackage_run", "m.circle", "-r", 8, "-t", 100_000)

    assert "running" in run(sys.executable, "-c", on_terminal, *long).stdout
    assert "running" not in run(sys.executable, "-c", on_terminal, *long[:2]).stdout
    assert run(*long).stderr == ""


def test_fuzzed_shape_flags_parse_or_are_refused():
    rng = random.Random(1)
    pieces = [
        "[",
        "]",
        ",",
        "0",
        "-1",
        "1.5",
        "true",
        "null",
        '"a"',
        "{}",
        "[]",
        "9" * 30,
        "NaN",
        "[" * 2000,
        "",
    ]
    parsed = 0
    for _ in range(int(os.environ.get("FUZZ_CASES", 2000))):
        text = list("[0,[1,2],2,[]]")
        for _ in range(rng.randint(1, 3)):
            text[rng.randrange(len(text))] = rng.choice(pieces)
        try:
            shapes = IndexedList(shapes=True).convert("".join(text), None, None)
        except click.BadParameter:
            continue
        parsed += 1
        assert all(type(n) is int and n >= 0 for index, shape in shapes.items() for n in (index, *shape))

    assert parsed


def test_an_ignored_interrupt_stays_ignored():
    save_model("m.circle", negation())
    Path("interrupt.py").write_text("import os, signal\nos.kill(os.getpid(), signal.SIGINT)")
    words = ("nnpackage_run", "m.circle", "--plugin", "interrupt.py", "-r", 2, "-t", 200_000)

    assert "EXECUTE" in run("sh", "-c", 'trap "" INT; exec "$@"', "sh", *words).stdout
