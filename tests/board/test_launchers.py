"""The launchers of samples/launchers: ssh against a server on loopback, and adb against a mock."""

import getpass
import os
import shlex
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.support.boards import assert_nothing_is_left, processes_naming, wait_until
from tests.support.commands import (
    SAMPLES,
    endless_loop,
    error_of,
    load_h5,
    negation,
    require_tool,
    run,
    save_h5,
    save_model,
    start,
)

SSHD = "/usr/sbin/sshd"
# As adb does, it reports on standard output, joins a command's words unquoted, and reads its input unless -n.
ADB = """
import getopt, os, shutil, subprocess, sys
verb, *words = sys.argv[1:]
if os.environ.get("ANDROID_SERIAL") == "absent":
    sys.exit("adb: device 'absent' not found")
if verb == "push":
    shutil.copyfile(*words)
    print(f"{words[0]}: 1 file pushed, 0 skipped.")
else:
    assert verb == "shell"
    options, command = getopt.getopt(words, "e:nT")
    source = subprocess.DEVNULL if ("-n", "") in options else None
    sys.exit(subprocess.call(["sh", "-c", " ".join(command)], stdin=source, start_new_session=True))
"""


@pytest.fixture(scope="module")
def ssh(tmp_path_factory):
    require_tool(SSHD)
    folder = tmp_path_factory.mktemp("sshd")
    for key in ("host", "user"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "banner").write_text("Welcome to the board\n")
    (folder / "config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        f"Banner {folder}/banner\nPidFile none\nStrictModes no\nAuthenticationMethods publickey\n"
    )
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # Where it drops root's privileges.
    with subprocess.Popen([SSHD, "-D", "-f", folder / "config", "-E", folder / "log"]) as server:
        try:
            wait_until(lambda: (folder / "log").exists() and "listening" in (folder / "log").read_text())
            options = ["-F", "/dev/null", "-i", f"{folder}/user", "-p", str(port), "-l", getpass.getuser()]
            options += [f"-oUserKnownHostsFile={folder}/known", "-oIdentityAgent=none"]
            yield shlex.join([str(SAMPLES / "launchers/ssh.sh"), *options, "127.0.0.1"])
        finally:
            server.terminate()


@pytest.fixture
def adb(tmp_path, monkeypatch):
    (tmp_path / "adb").write_text(f"#!{sys.executable} -S{ADB}")
    (tmp_path / "adb").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    return shlex.quote(str(SAMPLES / "launchers/adb.sh"))


@pytest.fixture(params=["ssh", "adb"])
def launcher(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def board_folder(tmp_path, monkeypatch):
    folder = tmp_path / 'the board\'s "$HOME" & `id` \\'
    folder.mkdir()
    monkeypatch.setenv("BOARD_DIR", str(folder))
    return folder


def test_every_byte_travels(launcher, board_folder, scratch, tmp_path):
    data = b"\n~.\r\n\x03\x04\0" + np.random.default_rng(0).bytes(1 << 20)
    value = np.frombuffer(data, np.int32)
    model = save_model(tmp_path / "m.circle", negation(value.shape, dtype=value.dtype))
    flags = ["-l", save_h5(tmp_path / "in.h5", value), "-d", tmp_path / "out.h5"]
    run("nnpackage_run", model, "--launcher", launcher, *flags)
    np.testing.assert_array_equal(load_h5(tmp_path / "out.h5")[0], -value)
    assert_nothing_is_left(board_folder)
    assert_nothing_is_left(scratch)


def test_an_abandoned_run_ends_on_the_board(launcher, board_folder, scratch, tmp_path):
    def busy_ticks():
        running = processes_naming(board_folder).items()
        stats = [
            (path / "stat").read_text() for path, words in running if words.startswith(bytes(board_folder))
        ]
        return sum(int(stat.split()[13]) for stat in stats)

    model = save_model(tmp_path / "m.circle", endless_loop())
    with start("nnpackage_run", model, "--launcher", launcher) as process:
        wait_until(lambda: busy_ticks() > 5)
        process.kill()
        process.communicate()
    wait_until(lambda: not processes_naming(board_folder) and not any(board_folder.iterdir()))
    assert_nothing_is_left(scratch)


def test_a_folder_that_the_board_lacks(launcher, tmp_path):
    model = save_model(tmp_path / "m.circle", negation())
    assert "No such file" in error_of(
        "nnpackage_run", model, "--launcher", launcher, BOARD_DIR=tmp_path / "no"
    )


def test_a_device_that_is_not_there(adb, tmp_path):
    model = save_model(tmp_path / "m.circle", negation())
    assert "'absent' not found" in error_of(
        "nnpackage_run", model, "--launcher", adb, ANDROID_SERIAL="absent"
    )
