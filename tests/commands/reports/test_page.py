"""`--html`, as headless Chromium reads it."""

import html
import os
import re
from pathlib import Path

import numpy as np

from tests.support.commands import op, require_tool, run, save_h5, save_model
from tests.support.models import Builder

HOSTILE = '"><script>document.title="run"</script><img src=x>'
OFFLINE = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


def test_the_page_has_its_parts_and_names_stay_text(tmp_path):
    require_tool("chromium")
    b = Builder()
    model = b.model(b.add(op("ABS"), b.add(op("NEG"), b.input((2, 3)))))
    model.graphs[0].outputs[0].name = HOSTILE
    name = save_model("<b>.circle", model)
    save_h5("in.h5", np.float32([[-1, -2, 3], [4, 5, 6]]))
    words = ("nnpackage_run", name, "-r", 20, "--load", "in.h5", "--expect", "in.h5", "--html", "p.html")
    run(*words, OP_BACKEND_Abs="reference", status=3)

    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    profile = f"--user-data-dir={tmp_path / 'browser'}"
    dom = run("chromium", *OFFLINE, *as_root, profile, "--dump-dom", Path("p.html").resolve().as_uri()).stdout

    assert html.unescape(re.search("<title>(.*)</title>", dom)[1]) == name
    assert re.findall("<h2>(.*)</h2>", dom) == [
        *("Comparison", "Timeline by backend", "Latency", "Slowest operators", "Time by operator type")
    ]
    assert {"cpu", "reference"} <= set(re.findall(r"<b>(\w+)</b>", dom))
    assert HOSTILE in html.unescape(dom)
    assert not re.search(r"<(script|img|link|iframe)|url\(", dom)
    assert re.findall(r"<div>(\d+)<i[^>]*></i>(0|&gt;1)</div>", dom) == [("4", "0"), ("2", "&gt;1")]
