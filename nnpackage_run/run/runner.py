"""What `nnpackage_run` does, in order: load, prepare, run, write files, print."""

from __future__ import annotations

import os
import sys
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
from nnpackage_run.tensors.files import check_capacity, read_tensors, write_tensors
from nnpackage_run.tensors.inputs import (
    Shapes,
    first_sample,
    loaded_inputs,
    random_inputs,
    raw_inputs,
    raw_paths,
    reshaped,
)
from nnpackage_run.tensors.random_stream import RandomStream
from nnpackage_run.terminal import ProgressBar, counted, notify, show

if TYPE_CHECKING:
    from nnpackage_run.reports.profile import Profile
    from nnpackage_run.tensors.compare import OutputComparison


def run(options: Options) -> int:
    files.require(options.path, options.load, options.expect)
    load_plugins(options.plugins)
    expected = read_tensors(options.expect) if options.expect else None
    first_times = _compile_apart(options) if options.mem_poll else None
    measured = Measurements(options.mem_poll)
    with _open_session(options, measured, is_quantized=first_times is not None) as session:
        inputs = _prepared_inputs(session, options, measured)
        measured.phases |= first_times or {}
        _print_notices(session)
        initial_state = session.save_state() if options.dump_tensors else {}
        measured.warm_up(session, inputs, options.warmup_runs)
        if options.mem_poll and "neurun.compiler.planner" in sys.modules:
            session.notices.append(
                "the memory figures include the compiler, as this plan cannot be cached whole"
            )
        outputs = measured.execute(session, inputs, options.num_runs, options.run_delay)
        outputs = _with_shapes(outputs, options.output_shape or {})
        if options.gpumem_poll:
            measured.device_kb = session.device_bytes >> 10
            session.notices.append(f"device memory: {measured.device_kb} kb")

        profile = comparison = None
        if options.profile or options.html:
            from nnpackage_run.reports.profile import measure_profile

            profile = measure_profile(session, inputs, measured.runs)
        if expected is not None:
            from nnpackage_run.tensors.compare import Tolerance, compare_outputs

            tolerance = Tolerance(options.atol, options.rtol, options.steps, options.top_k)
            comparison = compare_outputs(outputs, session.outputs, expected, tolerance)
        if options.dump_tensors:
            session.restore_state(initial_state)
            _dump_intermediates(session, inputs, options.dump_tensors)

        # Files come first, so that a closed pipe cannot lose them.
        _dump(inputs, options.dump_input, options.dump_input_raw)
        _dump(outputs, options.dump, options.dump_raw)
        _report(options, session, measured, profile, comparison)
    _print_notices(session)
    return MISMATCH if comparison and not comparison.matches else 0


def _compile_apart(options: Options) -> dict[str, float] | None:
    """Has a child fill the cache, so that this process holds the model alone. Gives the child's times."""

    def prepare() -> dict[str, float]:
        measured = Measurements(poll_memory=False)
        _prepare(_open_session(options, measured), options, measured)
        return measured.phases

    if options.load and not os.path.isfile(options.load):  # A pipe can be read only once.
        return None
    if not cache_is_usable():
        os.environ.update(NEURUN_CACHE="1", NEURUN_CACHE_DIR=scratch_folder(), NEURUN_CACHE_MB="")
    return in_child(prepare)


def _open_session(options: Options, measured: Measurements, is_quantized: bool = False) -> Session:
    """The model that is to run: the one named or, under `--quantize`, the one made from it."""
    common = {"strict": options.strict, "signature": options.signature, "progress": ProgressBar("compiling")}
    with measured.phase(LOAD):
        session = Session(options.path, force_float=options.force_float, **common)
    _check_paths(session, options)
    if not options.quantize:
        return session

    with session:
        if not is_quantized:
            from nnpackage_run.run.quantize import quantize

            quantize(session, options, _requested_shapes(session, options))
    # Loaded inputs are the float model's.
    force_float = bool(options.force_float or options.load or options.load_raw)
    with measured.phase(LOAD):
        return Session(options.qpath, force_float=force_float, **common)


def _print_notices(session: Session) -> None:
    notify(*(f"note: {notice}" for notice in dict.fromkeys(session.notices)))
    session.notices.clear()


def _requested_shapes(session: Session, options: Options) -> Shapes:
    """Both flags apply in PREPARE, so that compiling is never timed as a run."""
    shapes: dict[int, tuple[int, ...]] = {}
    for requested in (options.shape_prepare, options.shape_run):
        if requested == FROM_FILE:
            shapes.clear()
        elif requested:
            shapes.update(requested)
    _check_positions(shapes, len(session.inputs), "input")
    return shapes


def _prepared_inputs(session: Session, options: Options, measured: Measurements) -> list[np.ndarray]:
    inputs = _prepare(session, options, measured)
    if options.load_raw:
        return raw_inputs(session, options.load_raw)
    return random_inputs(session, RandomStream(options.seed)) if inputs is None else inputs


def _prepare(session: Session, options: Options, measured: Measurements) -> list[np.ndarray] | None:
    """Gives the inputs of `--load`, which it reads for their shapes."""
    shapes, inputs = _requested_shapes(session, options), None
    if options.load:
        inputs = loaded_inputs(session, first_sample(options.load), shapes)
        shapes = {position: array.shape for position, array in enumerate(inputs)}
    with measured.phase(PREPARE):
        session.prepare(shapes)
    return inputs


def _check_positions(shapes: Shapes, count: int, kind: str) -> None:
    if shapes and max(shapes) >= count:
        raise UsageError(
            f"a shape is given for {kind} {max(shapes)}, but the model has {counted(count, kind)}"
        )


def _check_paths(session: Session, options: Options) -> None:
    _check_positions(options.output_shape or {}, len(session.outputs), "output")
    check_capacity(options.dump, len(session.outputs))
    check_capacity(options.dump_input, len(session.inputs))
    raw_sources = raw_paths(options.load_raw, len(session.inputs))
    files.require(*raw_sources)
    if options.quantize and not options.qpath:
        from neurun.quantization import quantized_path

        options.qpath = quantized_path(options.path, options.quantize)
    destinations = [
        *(options.dump, options.dump_input, options.dump_tensors, options.json, options.html),
        options.qpath if options.quantize else None,
        *raw_paths(options.dump_raw, len(session.outputs)),
        *raw_paths(options.dump_input_raw, len(session.inputs)),
    ]
    package_files = session.package.files if session.package else []
    sources = [*package_files, options.load, options.expect, *raw_sources, *options.plugins]
    files.check_destinations(destinations, sources)


def _with_shapes(outputs: list[np.ndarray], shapes: Shapes) -> list[np.ndarray]:
    return [
        reshaped(array, shapes[position], f"output {position}") if position in shapes else array
        for position, array in enumerate(outputs)
    ]


def _dump(arrays: list[np.ndarray], path: str | None, raw_prefix: str | None) -> None:
    if raw_prefix and any(array.dtype.kind == "O" for array in arrays):
        raise FileError("a raw file cannot hold strings", "dump to HDF5")
    if path:
        write_tensors(path, arrays)
    for raw_path, array in zip(raw_paths(raw_prefix, len(arrays)), arrays, strict=False):
        files.write_file(raw_path, array.tobytes())
        notify(f"{raw_path} is generated.")


def _dump_intermediates(session: Session, inputs: list[np.ndarray], path: str) -> None:
    from nnpackage_run.reports.placement import operator_kinds

    kinds = operator_kinds(session)
    tensors = session.intermediates(inputs)
    names = [f"@{tensor.operator} {kinds[tensor.operator]} {tensor.name}" for tensor in tensors]
    write_tensors(path, [tensor.value for tensor in tensors], names)


def _report(
    options: Options,
    session: Session,
    measured: Measurements,
    profile: Profile | None,
    comparison: OutputComparison | None,
) -> None:
    if options.write_report:
        _write_csv(options.path, measured)
    if options.json:
        from nnpackage_run.reports.json_report import json_report

        files.write_file(options.json, json_report(session, measured, profile, comparison))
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
    show(*lines)


def _write_csv(path: str, measured: Measurements) -> None:
    model, backend = os.path.basename(os.path.realpath(path)), os.environ.get("BACKENDS") or "cpu"
    name = f"{program_name()}-{model}-{backend}.csv".replace(os.sep, "_")
    try:
        files.write_file(name, csv_report(measured, model, backend))
    except FileError as error:  # Upstream's scripts count on status 0 here.
        notify(f"warning: {error}")
