"""One case of `nnpkg test`: a package, on one placement, against its goldens."""

from __future__ import annotations

import os
import time
import zipfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import neurun
from nnpackage_run.errors import FileError
from nnpackage_run.sessions import open_session
from nnpackage_run.suite.building import MANIFEST, update_zip, write_folder
from nnpackage_run.suite.goldens import SIGNATURE_FILE, case_files, measured_allowances
from nnpackage_run.tensors.compare import Tolerance, compare_outputs
from nnpackage_run.tensors.files import EXPECTED_FILE, INPUT_FILE, read_packaged
from nnpackage_run.tensors.inputs import session_inputs

if TYPE_CHECKING:
    from neurun.board import Board
    from nnpackage_run.sessions import AnySession

PASSED, UPDATED, SKIPPED, DIFFERS, FAILED = "passed", "updated", "skipped", "differs", "failed"


class Case(NamedTuple):
    path: str
    backend: str | None  # None for the placement that the environment and the package choose.
    tolerance: Tolerance
    update: bool
    strict: bool
    signature: str | None = None
    board: Board | None = None

    @property
    def name(self) -> str:
        return f"{self.path}:{self.backend}" if self.backend else self.path


class Result(NamedTuple):
    status: str
    details: list[str]
    seconds: float = 0.0
    notices: tuple[str, ...] = ()  # The session's, such as what ran where.


def find_packages(path: str) -> Iterator[str]:
    """A file that the user names is always a case, so that it fails if it is no package."""
    if not os.path.isdir(path):
        yield path
        return
    visited = set()
    for folder, subfolders, names in os.walk(os.path.normpath(path), onerror=_unreadable, followlinks=True):
        real = os.path.realpath(folder)
        subfolders[:] = sorted(name for name in subfolders if _visible(name) and real not in visited)
        if real in visited:
            continue
        visited.add(real)
        # A package that has lost its MANIFEST must fail, not vanish from the suite.
        if any(os.path.lexists(os.path.join(folder, name)) for name in (MANIFEST, EXPECTED_FILE)):
            subfolders.clear()
            yield folder
            continue
        candidates = (os.path.join(folder, name) for name in sorted(names) if _visible(name))
        yield from filter(_is_zipped_package, candidates)


def _unreadable(error: OSError) -> None:
    raise FileError(f"cannot search {error.filename}: {error.strerror}")


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _is_zipped_package(path: str) -> bool:
    if not path.lower().endswith(".zip") or not os.path.isfile(path):
        return path.lower().endswith(".nnpkg")
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.replace("\\", "/").endswith(MANIFEST) for name in archive.namelist())
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return True  # It may have been one, so it is reported as a failure.


def run_case(case: Case) -> Result:
    start = time.perf_counter()
    try:
        if case.signature is None and (stored := neurun.open_package(case.path).read(SIGNATURE_FILE)):
            case = case._replace(signature=stored.decode(errors="replace").strip())
        placement = {
            "backend": case.backend,
            "inherit_placement": case.backend is None,
            "strict": case.strict,
        }
        with open_session(case.path, case.board, placement, signature=case.signature) as session:
            status, details = _check(case, session)
    except (neurun.NeurunError, MemoryError) as error:
        return Result(FAILED, [str(error) or "out of memory"], time.perf_counter() - start)
    return Result(status, details, time.perf_counter() - start, tuple(session.notices))


def _check(case: Case, session: AnySession) -> tuple[str, list[str]]:
    package = session.package
    if package is None or package.archive is None:
        raise FileError(f"{case.path} is a bare model, with no test case", "see nnpkg pack --goldens")
    given = read_packaged(package, INPUT_FILE)
    expected = None if case.update else read_packaged(package, EXPECTED_FILE)
    if not case.update and (expected is None or (given is None and session.inputs)):
        missing = EXPECTED_FILE if expected is None else INPUT_FILE
        raise FileError(f"the package has no {missing}", "--update writes it")
    inputs = session_inputs(session, given)
    outputs = session.run(inputs)
    ran = {placed.backend for placed in session.placement if placed.ran}
    if case.backend and case.backend not in ran:
        return SKIPPED, [f"{case.backend} ran none of its operators"]

    if expected is not None:
        comparison = compare_outputs(outputs, session.outputs, expected, case.tolerance)
        return (PASSED, []) if comparison.matches else (DIFFERS, comparison.lines())
    if case.board:
        session.close()  # A launcher that fails even now must leave the goldens alone.
    allowances = measured_allowances(case.path, inputs, outputs, case.signature)
    goldens = case_files(session, inputs, outputs, allowances, case.signature)
    if given is not None:
        del goldens[INPUT_FILE]
    (write_folder if os.path.isdir(case.path) else update_zip)(case.path, goldens)
    return UPDATED, []
