"""`nnpkg test`, on this machine and on a cluster."""

import json
import os
import shutil
import signal
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from tests.support.commands import (
    custom_model,
    endless_loop,
    error_of,
    load_h5,
    negation,
    run,
    save_package,
    start,
)
from tests.support.models import assert_same

X = np.arange(6, dtype=np.float32).reshape(2, 3)

PLUGIN = """
import os, signal, time
from pathlib import Path
import neurun

def wait_for_a_kill(x):
    if not os.path.exists("waiting"):
        Path("pids").write_text(f"{os.getppid()} {os.getpid()}")
        os.rename("pids", "waiting")
        time.sleep(300)
    return x

neurun.register_operator("Crash", lambda x: os.kill(os.getpid(), signal.SIGKILL))
neurun.register_operator("Same", lambda x: x)
neurun.register_operator("Wait", wait_for_a_kill)
"""


def good(path, **keywords):
    return save_package(path, negation(), [X], [-X], **keywords)


def with_operator(path, name):
    Path("plugin.py").write_text(PLUGIN)
    return save_package(path, custom_model(name), [X[0, :2]], [X[0, :2]])


def statuses(*words, **keywords):
    cases = json.loads(run("nnpkg", "test", *words, "--json", **keywords).stdout)["cases"]
    return {":".join(filter(None, [Path(c["package"]).name, c["backend"]])): c["status"] for c in cases}


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def waiting_pids():
    eventually(Path("waiting").exists)
    return map(int, Path("waiting").read_text().split())


def test_a_crash_or_a_hang_fails_that_case_only():
    with_operator("suite/a_crash", "Crash")
    save_package("suite/b_hang", endless_loop(), [X[0, :1]], [X[0, :1]])
    save_package('suite/c_<wrong & "odd">\x1b', negation(), [X], [X])
    save_package("suite/d_no_goldens", negation())
    shutil.make_archive("suite/deep/zipped", "zip", good("suite/deep/e_good"))
    shutil.make_archive("suite/not_a_package", "zip", "suite/deep/e_good/metadata")
    os.symlink("..", "suite/deep/loop")

    words = ("nnpkg", "test", "suite", "-j", 1, "--timeout", 4, "--plugin", "plugin.py", "--junit", "r.xml")
    assert run(*words, status=255).stdout.endswith("3 failed, 2 passed, 1 differs\n")

    suite = ElementTree.parse("r.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["6", "1", "3", "0"]
    found = {Path(case.get("name")).name: [(e.tag, e.get("message")) for e in case] for case in suite}
    assert found == {
        "a_crash": [("error", "crashed: Killed")],
        "b_hang": [("error", "timed out after 4 s")],
        'c_<wrong & "odd">\\x1b': [("failure", "output 0 'neg0_0': DIFFERS")],
        "d_no_goldens": [("error", "the package has no metadata/tc/expected.h5; --update writes it")],
        "e_good": [],
        "zipped.zip": [],
    }


def test_finding_nothing_or_skipping_all_is_a_failure():
    os.mkdir("empty")
    good("p")

    assert "no package under empty" in error_of("nnpkg", "test", "p", "empty", status=1)
    assert "nothing was tested" in run("nnpkg", "test", "p", "--skip", "*", status=1).stderr


def test_backends_ignore_other_keys_and_skip_what_they_did_not_run():
    with_operator("s/custom", "Same")
    good("s/keyed", config="OP_BACKEND_Neg=reference")
    good("s/listed")
    Path("skips").write_text("\ufefflist*:reference  # a reason\r\n")
    words = ("s", "--backends", "acl_neon,reference", "--skip-list", "skips", "--plugin", "plugin.py")

    assert statuses(*words, OP_BACKEND_MAP="0=reference") == {
        **{"custom:cpu": "skipped", "keyed:cpu": "passed", "listed:cpu": "passed"},
        **{"custom:reference": "passed", "keyed:reference": "passed", "listed:reference": "skipped"},
    }
    assert "both the cpu backend" in error_of("nnpkg", "test", "s", "--backends", "cpu,ruy", status=1)


def test_update_writes_goldens_into_folders_and_zips():
    save_package("s/stale", negation(), [X], [X])
    save_package("s/bare", negation())
    shutil.make_archive("s/zipped", "zip", "s", "stale")
    run("nnpkg", "test", "s/stale", "s/zipped.zip", status=3)

    assert set(statuses("s", "--update").values()) == {"updated"}

    assert statuses("s") == {"zipped.zip": "passed", "bare": "passed", "stale": "passed"}
    assert_same(load_h5("s/stale/metadata/tc/expected.h5"), [-X])
    assert_same(load_h5("s/bare/metadata/tc/expected.h5"), [-load_h5("s/bare/metadata/tc/input.h5")[0]])


def test_workers_end_with_the_command():
    with start("nnpkg", "test", with_operator("p", "Wait"), "--plugin", "plugin.py") as process:
        assert next(waiting_pids()) == process.pid
        process.kill()

        # The worker holds stderr open for as long as it lives.
        assert process.communicate(timeout=30) == ("", "")


def test_a_cluster_survives_a_killed_worker():
    import distributed

    with_operator("s/waits", "Wait")
    good("s/good")
    save_package("s/wrong", negation(), [X], [X])
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }

    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **loopback) as cluster:
        words = ("s", "--scheduler", cluster.scheduler_address, "--plugin", "plugin.py", "--json")
        with start("nnpkg", "test", *words) as process:
            dask_worker, _ = waiting_pids()
            assert dask_worker in [nanny.pid for nanny in cluster.workers.values()]
            os.kill(dask_worker, signal.SIGKILL)
            printed, _ = process.communicate(timeout=120)

    assert process.returncode == 3
    assert [case["status"] for case in json.loads(printed)["cases"]] == ["passed", "passed", "differs"]
