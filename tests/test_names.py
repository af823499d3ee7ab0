"""One name means one thing."""

import ast
from collections import defaultdict
from pathlib import Path

import neurun
import nnpackage_run


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for package in (neurun, nnpackage_run):
        for path in Path(package.__file__).parent.rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.ClassDef):
                    homes[node.name.lstrip("_")].append(str(path))
    assert {"Session", "Tolerance"} <= homes.keys()
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
