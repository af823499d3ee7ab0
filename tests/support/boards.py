"""Makes launchers, and finds what they leave behind."""

import os
import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path


def python_launcher(source):
    return shlex.join([sys.executable, "-S", "-c", f"import os, subprocess, sys, threading\n{source}"])


def shell_launcher(script):
    return shlex.join(["sh", "-c", script, "sh"])


def processes_naming(folder):
    """The command line of each, by its folder in /proc."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if os.fsencode(f"{folder}/") in (words := path.read_bytes()):
                found[path.parent] = words
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_nothing_is_left(folder):
    left = [*processes_naming(folder).values(), *folder.iterdir()]
    assert not left, left
