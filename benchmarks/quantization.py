"""The accuracy and size of quantised models beside ai-edge-quantizer's, and what `--min_snr` gives."""

from __future__ import annotations

import math
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import click
import h5py
import numpy as np

import neurun
from benchmarks.tables import print_head, print_row, times
from neurun.quantization import SCHEMES, quantization_error, quantize

RECIPES = {
    "int8": "static_wi8_ai8",
    "dynamic_int8": "dynamic_wi8_afp32",
    "int8_wo": "weight_only_wi8_afp32",
    "int4": "dynamic_wi4b32_afp32",
}
Samples = list[list[np.ndarray]]


def _read(path: Path) -> Samples:
    if path.suffix == ".npz":
        arrays = np.load(path)
        return list(map(list, zip(*(arrays[key] for key in sorted(arrays) if key[0] == "x"), strict=True)))
    with h5py.File(path) as file:
        groups = [file["value"][key] for key in sorted(file["value"], key=int)]
        return [[group[key][()] for key in sorted(group, key=int)] for group in groups]


def _by_peer(python: str, model: Path, scheme: str, samples: Samples) -> bytes | None:
    with tempfile.TemporaryDirectory() as folder:
        saved, target = Path(folder, "samples.npz"), Path(folder, "model.tflite")
        np.savez(saved, *zip(*samples, strict=True))
        script = Path(__file__).with_name("quantization_peer.py")
        done = subprocess.run(
            [python, "-P", script, model, RECIPES[scheme], saved, target], capture_output=True, text=True
        )
        if done.returncode:
            click.echo(f"ai-edge-quantizer failed: {done.stderr.strip().splitlines()[-1:]}", err=True)
            return None
        return target.read_bytes()


def _decibels(model: Path, data: bytes | None, unseen: Samples) -> str | None:
    if data is None:
        return None
    return (
        f"{min(each.signal_to_noise_db for each in quantization_error(model, data, unseen, threads=1)):.1f}"
    )


def _megabytes(data: bytes | None) -> str | None:
    return None if data is None else f"{len(data) / 1e6:.1f}"


def _speed_up(model: Path, data: bytes, sample: list[np.ndarray]) -> float:
    """By the least CPU time of runs that take turns on one thread."""
    sessions = [neurun.Session(each, threads=1, force_float=True) for each in (model, data)]
    least = [math.inf, math.inf]
    for position in [0, 0, 0, 1, 1, 1] * 7:
        start = time.thread_time()
        sessions[position].run(sample)
        least[position] = min(least[position], time.thread_time() - start)
    return least[0] / least[1]


def _compare_schemes(model: Path, samples: Samples, unseen: Samples, python: str) -> None:
    for scheme in RECIPES:
        ours = quantize(model, scheme, samples, min_snr=-math.inf, threads=1).to_bytes("tflite")
        blind = None if SCHEMES[scheme].activations else quantize(model, scheme).to_bytes("tflite")
        theirs = _by_peer(python, model, scheme, samples)
        decibels = [_decibels(model, each, unseen) for each in (ours, blind, theirs)]
        print_row(model.stem, scheme, *decibels, _megabytes(ours), _megabytes(theirs))


def _meet_bound(model: Path, samples: Samples, unseen: Samples, bound: float) -> None:
    start = time.process_time()
    result = quantize(model, "int8", samples, min_snr=bound, threads=1)
    data, seconds = result.to_bytes(), time.process_time() - start
    print_row(
        model.stem,
        ", ".join(f"{count} {name}" for name, count in Counter(result.mix.values()).items()),
        _decibels(model, data, unseen),
        times(_speed_up(model, data, unseen[0])),
        f"{len(data) / model.stat().st_size:.0%}",
        f"{seconds:.0f}",
    )


@click.command()
@click.argument("triples", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--peer_python", default=sys.executable, help="An interpreter that has ai-edge-quantizer.")
@click.option("--min_snr", default=20.0, show_default=True)
def main(triples: tuple[Path, ...], peer_python: str, min_snr: float) -> None:
    """TRIPLES are a float tflite file, samples to calibrate on, and samples to measure on.

    Samples are an HDF5 file of /value/<sample>/<input>, or an .npz file of stacked inputs x0, x1 and so on.
    """
    files = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    cases = [(model, _read(samples), _read(unseen)) for model, samples, unseen in files]
    columns = ("Model", "Scheme", "dB", "dB, no samples", "dB, peer", "MB", "MB, peer")
    print_head("Beside ai-edge-quantizer, on unseen samples", *columns)
    for case in cases:
        _compare_schemes(*case, peer_python)
    print_head(
        f"int8 with a bound of {min_snr:g} dB", "Model", "Operators", "dB", "Speed", "Size", "CPU seconds"
    )
    for case in cases:
        _meet_bound(*case, min_snr)


if __name__ == "__main__":
    main()
