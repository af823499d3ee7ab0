"""`--quantize`: calibrates, saves the quantised model and says how far it is from the original."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np

from neurun import Session, quantization
from nnpackage_run.errors import UsageError
from nnpackage_run.files import write_file
from nnpackage_run.run.options import Options
from nnpackage_run.tensors.inputs import Shapes, random_inputs, raw_inputs
from nnpackage_run.tensors.random_stream import RandomStream
from nnpackage_run.terminal import ProgressBar, counted, notify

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

    is_real = bool(options.load or options.load_raw)
    # With no source of samples, the ranges come from an earlier run under MINMAX_DUMP.
    calibrates = is_real or (options.minmax_runs and quantization.SCHEMES[options.quantize].activations)
    if options.min_snr not in (None, -math.inf) and not is_real:
        raise UsageError("--min_snr needs real samples to measure on", "give them with --load")
    quantized = quantization.quantize(
        options.path,
        options.quantize,
        samples() if calibrates else None,
        keep_float=options.keep_float,
        min_snr=options.min_snr if is_real else -math.inf,  # The error on noise says nothing.
        signature=options.signature,
        progress=ProgressBar("quantising"),
    )
    extension = os.path.splitext(options.qpath)[1][1:].lower()
    model = quantized.to_bytes(extension if extension in quantized.formats else None)
    errors = quantized.errors or quantization.quantization_error(
        options.path, model, list(islice(samples(), ERROR_SAMPLES)), signature=options.signature
    )
    write_file(options.qpath, model)
    notify(f"{options.qpath} is generated.")
    if extension == "tflite" and extension not in quantized.formats:
        notify("note: it is a circle file, since tflite needs a tflite source and a scheme that LiteRT runs")
    _report(quantized, options.quantize, errors)


def _report(quantized: quantization.Quantized, scheme: str, errors: list[quantization.OutputError]) -> None:
    if (counts := Counter(quantized.mix.values())).keys() - {scheme}:
        notify(
            "note: " + ", ".join(f"{counted(count, 'operator')} in {name}" for name, count in counts.items())
        )
    if quantized.left_in_float:
        kinds = ", ".join(dict.fromkeys(op for _, op in quantized.left_in_float))
        notify(f"note: left in float: {counted(len(quantized.left_in_float), 'operator')} ({kinds})")
    if quantized.held_out:
        notify(f"checked on {counted(quantized.held_out, 'sample')} that did not calibrate:")
    for position, error in enumerate(errors):
        notify(
            f"output {position} {error.name!r} against the float model: "
            f"signal-to-noise {error.signal_to_noise_db:.1f} dB, largest error {error.largest_error:.6g}"
        )
