"""What `nnpackage_run` does, in order: load, prepare, run, write files, print."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from neurun import Session, cache_is_usable
from nnpackage_run import files
from nnpackage_run.errors import MISMATCH, FileError, UsageError
from nnpackage_run.flags import FROM_FILE
from nnpackage_run.measure.phases import LOAD, PREPARE, Measurements
from nnpackage_run.plugins import load_plugins
from nnpackage_run.process import in_child, program_name, scratch_folder
from nnpackage_run.reports.timings import csv_report, run_lines, table_lines
from nnpackage_run.run.options import Options
from nnpackage_run.run.results import Results
from nnpackage_run.sessions import open_session
from nnpackage_run.tensors.data_set import DataSet
from nnpackage_run.tensors.files import write_tensors
from nnpackage_run.tensors.inputs import Shapes, random_inputs, raw_inputs, raw_paths, reshaped
from nnpackage_run.tensors.random_stream import RandomStream
from nnpackage_run.terminal import ProgressBar, counted, notify, show

if TYPE_CHECKING:
    from nnpackage_run.reports.profile import Profile
    from nnpackage_run.sessions import AnySession
    from nnpackage_run.tensors.compare import OutputComparison
    from nnpackage_run.tensors.labels import Accuracy


def run(options: Options) -> int:
    files.require(options.path, options.load, options.expect, options.labels)
    load_plugins(options.plugins)
    options.samples = DataSet.of(options.load, options.mean, options.std, [options.labels, options.expect])
    first_times = _compile_apart(options) if options.mem_poll else None
    measured = Measurements(options.mem_poll)
    session, results = _open_session(options, measured, is_quantized=first_times is not None)
    with session:
        samples = _prepared_samples(session, options, measured)
        first = next(samples)
        measured.phases |= first_times or {}
        _print_notices(session)
        measured.warm_up(session, first, options.warmup_runs)
        if options.mem_poll and "neurun.compiler.planner" in sys.modules:
            session.notices.append(
                "the memory figures include the compiler, as this plan cannot be cached whole"
            )
        for inputs in chain([first], samples):
            if inputs is not first:
                _start_afresh(session, inputs)
            outputs = measured.execute(session, inputs, options.num_runs, options.run_delay)
            results.add(inputs, _with_shapes(outputs, options.output_shape or {}), session.outputs)
        if inputs is not first:
            _start_afresh(session, first)
        if options.gpumem_poll:
            measured.device_kb = session.device_bytes >> 10
            session.notices.append(f"device memory: {measured.device_kb} kb")

        profile, comparison = None, results.comparison()
        if options.profile or options.html:
            from nnpackage_run.reports.profile import measure_profile

            profile = measure_profile(session, first, measured.runs)
        if not isinstance(session, Session):
            session.close()  # A launcher that fails even now must leave the files alone.
            measured.phases |= {LOAD: session.load_ms, PREPARE: session.prepare_ms}
        elif options.dump_tensors:
            session.reset()
            _dump_intermediates(session, first, options.dump_tensors)

        # Files come first, so that a closed pipe cannot lose them.
        results.inputs.write()
        results.outputs.write()
        _report(options, session, measured, profile, comparison, results.accuracy)
    _print_notices(session)
    return MISMATCH if comparison and not comparison.matches else 0


def _start_afresh(session: AnySession, inputs: list[np.ndarray]) -> None:
    """So that a sample's results do not depend on the others, and compiling is not timed as a run."""
    session.reset()
    session.prepare([array.shape for array in inputs])


def _compile_apart(options: Options) -> dict[str, float] | None:
    """Has a child fill the cache, so that this process holds the model alone. Gives the child's times."""

    def prepare() -> dict[str, float]:
        measured = Measurements(poll_memory=False)
        _prepare(_open_session(options, measured)[0], options, measured)
        return measured.phases

    if options.load and not os.path.isfile(options.samples.paths[0]):  # A pipe can be read only once.
        return None
    if not cache_is_usable():
        os.environ.update(NEURUN_CACHE="1", NEURUN_CACHE_DIR=scratch_folder(), NEURUN_CACHE_MB="")
    return in_child(prepare)


def _open_session(
    options: Options, measured: Measurements, is_quantized: bool = False
) -> tuple[AnySession, Results]:
    """The model that is to run: the one named or, under `--quantize`, the one made from it."""
    placement = {"strict": options.strict}
    common = {"signature": options.signature, "progress": ProgressBar("compiling")}
    common["carry"] = dict(options.carry_to) or options.carry
    with measured.phase(LOAD):
        board = None if options.quantize else options.board  # Calibration runs here.
        session = open_session(options.path, board, placement, force_float=options.force_float, **common)
    results = Results(options)
    _check_paths(session, options, results)
    if not options.quantize:
        return session, results

    assert isinstance(session, Session)
    with session:
        if not is_quantized:
            from nnpackage_run.run.quantize import quantize

            quantize(session, options, _requested_shapes(session, options))
    # Loaded inputs are the float model's.
    force_float = bool(options.force_float or options.load or options.load_raw)
    with measured.phase(LOAD):
        return open_session(
            options.qpath, options.board, placement, force_float=force_float, **common
        ), results


def _print_notices(session: AnySession) -> None:
    notify(*(f"note: {notice}" for notice in dict.fromkeys(session.notices)))
    session.notices.clear()


def _requested_shapes(session: AnySession, options: Options) -> Shapes:
    """Both flags apply in PREPARE, so that compiling is never timed as a run."""
    shapes: dict[int, tuple[int, ...]] = {}
    for requested in (options.shape_prepare, options.shape_run):
        if requested == FROM_FILE:
            shapes.clear()
        elif requested:
            shapes.update(requested)
    _check_positions(shapes, len(session.inputs), "input")
    return shapes


def _prepared_samples(
    session: AnySession, options: Options, measured: Measurements
) -> Iterator[list[np.ndarray]]:
    loaded = _prepare(session, options, measured)
    if options.load_raw:
        return iter([raw_inputs(session, options.load_raw)])
    return loaded or iter([random_inputs(session, RandomStream(options.seed))])


def _prepare(
    session: AnySession, options: Options, measured: Measurements
) -> Iterator[list[np.ndarray]] | None:
    """Gives the samples of `--load`. It reads the first for its shapes."""
    shapes, samples = _requested_shapes(session, options), None
    if options.samples:
        loaded = options.samples.inputs(session, shapes, "samples")
        first = next(loaded)
        shapes, samples = {at: array.shape for at, array in enumerate(first)}, chain([first], loaded)
    with measured.phase(PREPARE):
        session.prepare(shapes)
    return samples


def _check_positions(shapes: Shapes, count: int, kind: str) -> None:
    if shapes and max(shapes) >= count:
        raise UsageError(
            f"a shape is given for {kind} {max(shapes)}, but the model has {counted(count, kind)}"
        )


def _check_paths(session: AnySession, options: Options, results: Results) -> None:
    _check_positions(options.output_shape or {}, len(session.outputs), "output")
    raw_sources = raw_paths(options.load_raw, len(session.inputs))
    files.require(*raw_sources)
    if options.quantize and not options.qpath:
        from neurun.quantization import quantized_path

        options.qpath = quantized_path(options.path, options.quantize)
    destinations = [
        *results.outputs.destinations(len(session.outputs)),
        *results.inputs.destinations(len(session.inputs)),
        *(options.dump_tensors, options.json, options.html),
        options.qpath if options.quantize else None,
    ]
    package_files = session.package.files if session.package else []
    samples = options.samples.paths if options.samples else []
    sources = [*package_files, *samples, *results.sources, *raw_sources, *options.plugins]
    files.check_destinations(destinations, sources)


def _with_shapes(outputs: list[np.ndarray], shapes: Shapes) -> list[np.ndarray]:
    return [
        reshaped(array, shapes[position], f"output {position}") if position in shapes else array
        for position, array in enumerate(outputs)
    ]


def _dump_intermediates(session: Session, inputs: list[np.ndarray], path: str) -> None:
    from nnpackage_run.reports.placement import operator_kinds
    from nnpackage_run.tensors.layer_dumps import layer_label

    kinds = operator_kinds(session)
    tensors = session.intermediates(inputs, copy=False)
    names = [layer_label(tensor.operator, kinds[tensor.operator], tensor.name) for tensor in tensors]
    write_tensors(path, [tensor.value for tensor in tensors], names)


def _report(
    options: Options,
    session: AnySession,
    measured: Measurements,
    profile: Profile | None,
    comparison: OutputComparison | None,
    accuracy: Accuracy | None,
) -> None:
    if options.write_report:
        _write_csv(options.path, measured)
    if options.json:
        from nnpackage_run.reports.json_report import json_report

        files.write_file(options.json, json_report(session, measured, profile, comparison, accuracy))
    if options.html:
        from nnpackage_run.reports.page import html_page

        files.write_file(options.html, html_page(options.path, profile, comparison))

    lines = [*(run_lines(measured) if options.verbose_level else ()), *table_lines(measured)]
    if options.plan:
        from nnpackage_run.reports.placement import plan_lines

        lines += plan_lines(session)
    if profile and options.profile:
        lines += profile.lines()
    if comparison:
        lines += comparison.lines()
    if accuracy:
        lines.append(accuracy.line())
    show(*lines)


def _write_csv(path: str, measured: Measurements) -> None:
    model, backend = os.path.basename(os.path.realpath(path)), os.environ.get("BACKENDS") or "cpu"
    name = f"{program_name()}-{model}-{backend}.csv".replace(os.sep, "_")
    try:
        files.write_file(name, csv_report(measured, model, backend))
    except FileError as error:  # Upstream's scripts count on status 0 here.
        notify(f"warning: {error}")
