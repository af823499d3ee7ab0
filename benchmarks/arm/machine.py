"""An aarch64 Linux under qemu-user, with Python, our dependencies and LiteRT, as any of several cores."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).parent
CHECKOUT = HERE.parent.parent
LAB = Path(os.environ.get("ARM_LAB", Path.home() / ".cache/arm-lab"))
_PLUGIN = LAB / "block_counter.so"  # The last that setup.sh builds.
_ARMV8 = "fp asimd evtstrm aes pmull sha1 sha2 crc32 cpuid"
_ARMV8_2 = f"{_ARMV8} atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"


class EmulatedCore(NamedTuple):
    qemu: str
    pipes: str  # llvm-mca's model.
    part: int
    features: str  # As Linux lists them.


CORES = {
    "cortex-a53": EmulatedCore("cortex-a53", "cortex-a53", 0xD03, _ARMV8),
    "cortex-a55": EmulatedCore("cortex-a76", "cortex-a55", 0xD05, _ARMV8_2),
    "cortex-a76": EmulatedCore("cortex-a76", "neoverse-n1", 0xD0B, _ARMV8_2),
    "neoverse-v2": EmulatedCore(
        "max,sve=off,sme=off,pauth-impdef=on", "neoverse-v2", 0xD4F, f"{_ARMV8_2} asimdfhm i8mm bf16"
    ),
}


def is_built() -> bool:
    return _PLUGIN.exists()


def build() -> None:
    if not is_built():
        subprocess.run([HERE / "setup.sh", LAB, sys.executable], check=True)
    for core in CORES:
        _make_root(core)


def _make_root(core: str) -> None:
    """qemu looks for every absolute path under its root first, so each core's root has its own cpuinfo."""
    root, (_, _, part, features) = LAB / core, CORES[core]
    if not (cpuinfo := root / "proc/cpuinfo").exists():
        cpuinfo.parent.mkdir(parents=True)
        for entry in (LAB / "root").iterdir():
            (root / entry.name).symlink_to(entry)
        rest = (
            f"Features\t: {features}\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
            f"CPU variant\t: 0x2\nCPU part\t: {part:#x}\nCPU revision\t: 0\n\n"
        )
        cpuinfo.write_text("".join(f"processor\t: {n}\n{rest}" for n in range(os.cpu_count() or 1)))


def python(core: str, *arguments: Any, log: Path | None = None, **options: Any) -> subprocess.Popen:
    """Starts its Python on this checkout. With a log, the blocks of instructions that it runs are counted."""
    ignored = ("OPENBLAS", "PYTHON")  # They describe the host's.
    environment = {key: value for key, value in os.environ.items() if not key.startswith(ignored)} | {
        "PYTHONHOME": str(LAB / "root/usr"),
        "PYTHONPATH": os.pathsep.join(map(str, (LAB / "site", CHECKOUT, CHECKOUT / "runtime"))),
        "OPENBLAS_NUM_THREADS": "1",
    }
    plugin = ["-plugin", f"{_PLUGIN},log={log}"] if log else []
    qemu = ["qemu-aarch64", "-cpu", CORES[core].qemu, "-L", str(LAB / core), *plugin]
    return subprocess.Popen([*qemu, LAB / "root/usr/bin/python3.11", *arguments], env=environment, **options)
