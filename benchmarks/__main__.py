import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

import neurun
from benchmarks.arm.cycles import compare_cycles
from benchmarks.arm.loops import compare_loops
from benchmarks.arm.machine import CORES
from benchmarks.cases import Case
from benchmarks.commands import time_commands
from benchmarks.contenders import LITERT, Contender
from benchmarks.crowd import compare_crowded
from benchmarks.exported import compare_exported
from benchmarks.language import compare_language
from benchmarks.lengths import compare_lengths
from benchmarks.race import Pace
from benchmarks.sharing import compare_sharing
from benchmarks.speed import MODES, compare_scaling, compare_speed
from benchmarks.startup import compare_startup
from benchmarks.wide.files import write_models

HERE = Path(__file__).parent
BUILT = HERE.parent / "build"


def _model_paths(sources: Sequence[str], match: str) -> Iterator[Path]:
    for source in sources:
        path = Path(source)
        if source == "zoo" and not path.exists():
            path = BUILT / "zoo"
            subprocess.run(
                [sys.executable, HERE / "zoo/inflate.py", path], check=True, stdout=subprocess.DEVNULL
            )
        elif not path.exists():
            raise click.BadParameter(f"{source} does not exist", param_hint="MODELS")
        found = sorted(each for each in path.rglob("*") if each.suffix in (".tflite", ".circle"))
        yield from (each for each in (found if path.is_dir() else [path]) if match in os.fspath(each))


def _cases(paths: Sequence[Path], folder: Path) -> Iterator[Case]:
    for number, path in enumerate(paths):
        try:
            yield Case(path, folder / f"{number}.npz")
        except neurun.NeurunError as error:
            print(f"Left out {path.name}: {error}")


def _installed(peers: Sequence[Contender], names: Sequence[str]) -> tuple[Contender, ...]:
    wanted = [peer for peer in peers if not names or peer.runtime in names]
    for peer in wanted:
        if not peer.installed:
            print(f"{peer.label} is not installed; `make bench` installs it.")
    return tuple(peer for peer in wanted if peer.installed)


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1)
@click.option(
    "--mode",
    type=click.Choice(
        [
            *MODES,
            "startup",
            "commands",
            "crowd",
            "sharing",
            "scaling",
            "language",
            "lengths",
            "arm",
            "armv7",
            "export",
            "write-wide",
        ]
    ),
    default="f32",
    help="What to measure.",
)
@click.option(
    "--threads", "-t", type=click.IntRange(1), multiple=True, help="May repeat. Default: 1 and all."
)
@click.option("--match", "-k", default="", metavar="TEXT", help="Only the models whose path holds this.")
@click.option("--peer", "peers", type=click.Choice(["litert", "openvino", "onert"]), multiple=True)
@click.option(
    "--core", "arm_cores", type=click.Choice(list(CORES)), multiple=True, help="For arm. Default: all."
)
@click.option(
    "--hot", type=click.IntRange(0), help="For arm: cycles by kernel, and so many of the dearest blocks."
)
@click.option("--rounds", type=click.IntRange(1), default=Pace.rounds)
@click.option(
    "--seconds", type=click.FloatRange(1e-3), default=Pace.seconds, help="For each turn in a round."
)
def main(
    models: tuple[str, ...],
    mode: str,
    threads: tuple[int, ...],
    match: str,
    peers: tuple[str, ...],
    arm_cores: tuple[str, ...],
    hot: int | None,
    rounds: int,
    seconds: float,
) -> None:
    """Time MODELS, which are files or folders (default: the zoo), and print Markdown tables.

    A runtime's time is given only if its outputs agree with LiteRT's. The exit status is 1 if ours do not.

    \b
    f32         one run, beside LiteRT, OpenVINO (float32 arithmetic) and onert
    avx2        the same, with us and OpenVINO held to AVX2
    reduced     FP16_ENABLE=1 beside OpenVINO's default precision
    startup     a whole process, cold and warm, and its peak memory
    commands    each command as a whole process, with an empty cache
    crowd       four processes on two cores
    sharing     threads that call one session, with one core each
    scaling     each power of two of threads, up to all
    language    prefill, tokens and memory of models with prefill and decode signatures
    lengths     inputs whose unknown dimensions change from run to run
    arm         modelled cycles on emulated Arm cores, beside LiteRT
    armv7       the products' inner loops on 32-bit Arm, in modelled cycles against the peak
    export      the exported executable beside nnpackage_run
    write-wide  measure nothing: write a set of untuned models into the folder MODELS
    """
    if mode == "write-wide":
        for path in write_models(Path(models[0]) if models else BUILT / "wide", match):
            print(path)
        return
    if not (paths := list(_model_paths(models or ["zoo"], match))):
        raise click.UsageError("found no .tflite or .circle file")
    pace, cores = Pace(rounds, seconds), neurun.usable_cores()
    if mode == "language":
        passed = [compare_language(paths, count, pace) for count in threads or sorted({1, cores})]
        sys.exit(0 if all(passed) else 1)
    if mode == "commands":
        passed = [time_commands(paths, count) for count in threads or [cores]]
        sys.exit(0 if all(passed) else 1)
    with tempfile.TemporaryDirectory() as folder:
        cases = list(_cases(paths, Path(folder)))
        if mode in MODES:
            chosen = MODES[mode]._replace(peers=_installed(MODES[mode].peers, peers))
            passed = [compare_speed(cases, chosen, count, pace) for count in threads or sorted({1, cores})]
        elif mode == "startup":
            passed = [compare_startup(cases, count, rounds) for count in threads or [cores]]
        elif mode == "lengths":
            passed = [compare_lengths(cases, count, rounds) for count in threads or sorted({1, cores})]
        elif mode == "sharing":
            passed = [compare_sharing(cases, count, pace) for count in threads or [cores]]
        elif mode == "arm":
            passed = [compare_cycles(cases, core, hot) for core in arm_cores or CORES]
        elif mode == "armv7":
            passed = [compare_loops(cases)]
        elif mode == "export":
            passed = [compare_exported(cases, count, pace) for count in threads or sorted({1, cores})]
        elif mode == "crowd":
            passed = [compare_crowded(cases, _installed([LITERT], peers), pace)]
        else:
            counts = threads or sorted({min(2**power, cores) for power in range(cores.bit_length() + 1)})
            passed = [compare_scaling(cases, _installed([LITERT], peers), counts, pace)]
    sys.exit(0 if cases and all(passed) else 1)


if __name__ == "__main__":
    main()
