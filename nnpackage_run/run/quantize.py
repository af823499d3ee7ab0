"""`--quantize`: calibrates, saves the quantised model and says how far it is from the original."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import numpy as np

from neurun import Session, quantization
from nnpackage_run.files import write_file
from nnpackage_run.run.options import Options
from nnpackage_run.tensors.inputs import Shapes, random_inputs, raw_inputs
from nnpackage_run.tensors.random_stream import RandomStream
from nnpackage_run.terminal import counted, notify

ERROR_SAMPLES = 16


def quantize(session: Session, options: Options, shapes: Shapes) -> None:
    def samples() -> Iterator[list[np.ndarray]]:
        if options.load:
            yield from options.samples.inputs(session, shapes, "samples")
            return
        session.prepare(shapes)
        if options.load_raw:
            yield raw_inputs(session, options.load_raw)
            return
        stream = RandomStream(options.seed)
        yield from (random_inputs(session, stream) for _ in range(max(options.minmax_runs, 1)))

    # With no source of samples, the ranges come from an earlier run under MINMAX_DUMP.
    calibration = samples() if options.load or options.load_raw or options.minmax_runs else None
    quantized = quantization.quantize(
        options.path, options.quantize, calibration, signature=options.signature
    )
    model = quantized.to_bytes()
    errors = quantization.quantization_error(
        options.path, model, list(islice(samples(), ERROR_SAMPLES)), signature=options.signature
    )
    write_file(options.qpath, model)
    notify(f"{options.qpath} is generated.")
    if quantized.left_in_float:
        kinds = ", ".join(dict.fromkeys(op for _, op in quantized.left_in_float))
        notify(f"note: left in float: {counted(len(quantized.left_in_float), 'operator')} ({kinds})")
    for position, error in enumerate(errors):
        notify(
            f"output {position} {error.name!r} against the float model: "
            f"signal-to-noise {error.signal_to_noise_db:.1f} dB, largest error {error.largest_error:.6g}"
        )
