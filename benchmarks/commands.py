"""The time of each command as a whole process, with an empty cache."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.tables import print_head, print_row

MODEL = "MODEL"
MISMATCH = 3  # Random inputs may well give a finding.
COMMANDS = {  # Later ones read the files of earlier ones.
    "run": ["nnpackage_run", MODEL],
    "inspect": ["nnpkg", "inspect", MODEL],
    "export": ["nnpkg", "export", MODEL, "-o", "exported"],
    "verify": ["nnpkg", "verify", MODEL],
    "pack --goldens": ["nnpkg", "pack", MODEL, "--goldens", "-o", "packages"],
    "test": ["nnpkg", "test", "packages"],
    "--dump_tensors": ["nnpackage_run", MODEL, "--dump_tensors", "tensors.h5"],
    "diff of those": ["nnpkg", "diff", "tensors.h5", "tensors.h5"],
    "--quantize": ["nnpackage_run", MODEL, "-q", "dynamic_int8", "--qpath", "twin.circle"],
    "compare with that": ["nnpkg", "compare", MODEL, "twin.circle"],
    "compare with LiteRT": ["nnpkg", "compare", MODEL, "--against", "litert"],
}


def _seconds(command: Sequence[str], model: Path, folder: str, threads: int) -> str | None:
    """None if it refuses the model, as the quantiser does one that is quantised."""
    program = Path(sys.executable).with_name(command[0])
    arguments = [str(model.resolve()) if each == MODEL else each for each in command[1:]]
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"NEURUN_CACHE_DIR": cache, "NUM_THREADS": str(threads)}
        start = time.perf_counter()
        status = subprocess.run([program, *arguments], cwd=folder, env=settings, capture_output=True)
        return f"{time.perf_counter() - start:.1f}" if status.returncode in (0, MISMATCH) else None


def time_commands(models: Sequence[Path], threads: int) -> bool:
    print_head(f"Seconds with an empty cache, on {threads} thread(s).", "Model", *COMMANDS)
    all_ran = True
    for model in models:
        with tempfile.TemporaryDirectory() as folder:
            times = [_seconds(command, model, folder, threads) for command in COMMANDS.values()]
        print_row(model.stem, *times)
        all_ran &= times[0] is not None
    return all_ran
