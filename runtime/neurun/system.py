"""What the operating system and the processor are asked. It loads on any platform, and without NumPy."""

from __future__ import annotations

import ctypes
import errno
import math
import mmap
import os
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import accumulate
from typing import NamedTuple, TypeVar

from neurun.errors import ConfigError, LimitError, RunError

MIB = 1 << 20

# The platform

X86_64_V2 = frozenset({"cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"})


def check_platform() -> None:
    """Refuses a machine on which nothing can run. NumPy would crash there, so this comes before it."""
    if sys.platform == "win32":
        raise ConfigError("Windows is not supported", "install it under WSL 2, where everything works")
    with suppress(RunError):  # The processor cannot be asked, but the backends without machine code may work.
        if architecture() == "x86_64" and (missing := X86_64_V2 - processor().features):
            raise ConfigError(
                f"this processor is below x86-64-v2: it lacks {', '.join(sorted(missing))}",
                "use a newer one, or give a virtual machine its host's CPU type",
            )


def architecture() -> str:
    """This process's, as in an LLVM triple. A 64-bit kernel may be running a 32-bit Python."""
    machine = os.uname().machine.replace("arm64", "aarch64")
    return machine if sys.maxsize > 2**32 else f"32-bit {machine}"


def platform_without_llvmlite() -> str | None:
    """What this platform is called, if llvmlite has no wheel for it."""
    if architecture() not in ("x86_64", "aarch64"):
        return architecture()
    if sys.platform == "darwin":
        return "Intel Macs" if architecture() == "x86_64" else None
    if sys.platform == "linux":
        return None if hasattr(libc(), "gnu_get_libc_version") else "Alpine and other musl systems"
    return sys.platform


@cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def release_free_memory() -> None:
    """glibc keeps what small blocks have freed. Other C libraries have no such call."""
    if trim := getattr(libc(), "malloc_trim", None):
        trim(0)


def restore_default_action(signal: int) -> None:
    """On any thread, unlike `signal.signal`."""
    libc().signal(signal, None)


# Pages

HUGE_PAGE = 2 * MIB
Mapping = TypeVar("Mapping", bound=mmap.mmap)


def private_memory(kind: type[Mapping], size: int) -> Mapping:
    """Zeroed, and copied rather than shared by a fork."""
    return kind(-1, max(size, 1), flags=mmap.MAP_PRIVATE)


def map_pages(size: int) -> tuple[mmap.mmap, int]:
    """A mapping, and where in it these bytes start: on a page, and on huge pages if they are many."""
    if size < HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return private_memory(mmap.mmap, size), 0
    mapping = private_memory(mmap.mmap, size + 2 * HUGE_PAGE)
    with suppress(OSError):  # The kernel may have been built without them.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping, -ctypes.addressof(ctypes.c_char.from_buffer(mapping)) % HUGE_PAGE


def drop_pages(data: object, start: int = 0, size: int | None = None) -> None:
    """Lets go of what was read of a mapped file. It is read again if it is touched."""
    # Writable mappings hold their only copy; and after `mlockall`, pages cannot be let go.
    if isinstance(data, mmap.mmap) and memoryview(data).readonly:
        with suppress(OSError):
            data.madvise(mmap.MADV_DONTNEED, start, size or len(data))


def make_executable(address: int, size: int) -> None:
    """The system makes the instruction cache coherent when a page first becomes executable."""
    if libc().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC):
        raise RunError(
            f"this system forbids running generated code ({os.strerror(ctypes.get_errno())})",
            "use OP_BACKEND_ALLOPS=reference",
        )


# The processor


class Processor(NamedTuple):
    name: str
    features: frozenset[str]  # By their LLVM names; only those whose registers the system saves.
    vendor: str = ""
    family: int = 0
    parts: frozenset[tuple[int, int]] = frozenset()  # The implementer and number of each kind of Arm core.


_EAX, _EBX, _ECX, _EDX = range(4)
EXTENDED_LEAVES = 0x80000000
_YMM, _ZMM, _TILES = 0x6, 0xE6, 0x60000  # Bits of XCR0.
# The leaf, subleaf and register of CPUID, the state that must be enabled, and each feature's bit.
X86_FEATURES = (
    (1, 0, _ECX, 0, {"sse3": 0, "ssse3": 9, "cx16": 13, "sse4.1": 19, "sse4.2": 20}),
    (1, 0, _ECX, 0, {"movbe": 22, "popcnt": 23}),
    (1, 0, _ECX, _YMM, {"fma": 12, "avx": 28, "f16c": 29}),
    (7, 0, _EBX, 0, {"bmi": 3, "bmi2": 8}),
    (7, 0, _EBX, _YMM, {"avx2": 5}),
    (7, 0, _EBX, _ZMM, {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31}),
    (7, 0, _ECX, _ZMM, {"avx512vbmi": 1, "avx512vnni": 11}),
    (7, 0, _EDX, _TILES, {"amx-int8": 25}),
    (7, 1, _EAX, _YMM, {"avxvnni": 4}),
    (EXTENDED_LEAVES + 1, 0, _ECX, 0, {"sahf": 0, "lzcnt": 5}),
)
OSXSAVE = 1 << 27
# void cpuid(leaf, subleaf, uint32_t registers[4])
CPUID = bytes.fromhex(
    "53 4989d0 89f8 89f1"  # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi
    "0fa2"  # cpuid
    "418900 41895804 41894808 4189500c"  # Stores eax, ebx, ecx and edx at r8.
    "5b c3"  # pop rbx; ret
)
XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret
AMX_REQUEST = 158, 0x1023, 18  # The system call arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
AT_HWCAP, _AT_HWCAP2 = 16, 26
# Where Linux gives each feature's bit, and what macOS calls it.
ARM_FEATURES = {
    "lse": (AT_HWCAP, 8, "LSE"),
    "fullfp16": (AT_HWCAP, 10, "FP16"),
    "rdm": (AT_HWCAP, 12, "RDM"),
    "dotprod": (AT_HWCAP, 20, "DotProd"),
    "i8mm": (_AT_HWCAP2, 13, "I8MM"),
}
_CPUINFO = "/proc/cpuinfo"


@cache
def processor() -> Processor:
    """The one that runs this process. Under valgrind or an emulator, /proc/cpuinfo describes another."""
    if architecture() == "x86_64":
        return _x86_processor()
    if (architecture(), sys.platform) == ("aarch64", "darwin"):
        return _apple_processor()
    if (architecture(), sys.platform) == ("aarch64", "linux"):
        return _arm_processor()
    return Processor(architecture(), frozenset())


def _apple_processor() -> Processor:
    features = (
        name for name, (*_, own) in ARM_FEATURES.items() if any(_sysctl(f"hw.optional.arm.FEAT_{own}"))
    )
    return Processor(_sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(), frozenset(features), "Apple")


def _arm_processor() -> Processor:
    features = (
        name
        for name, (entry, bit, _) in ARM_FEATURES.items()
        if libc().getauxval(ctypes.c_ulong(entry)) >> bit & 1
    )
    cores = re.findall(r"CPU implementer\s*: (\w+).*?CPU part\s*: (\w+)", _read(_CPUINFO), re.DOTALL)
    parts = frozenset((int(implementer, 16), int(part, 16)) for implementer, part in cores)
    return Processor("aarch64", frozenset(features), parts=parts)


def _x86_processor() -> Processor:
    with private_memory(mmap.mmap, mmap.PAGESIZE) as page:
        page.write(CPUID + XGETBV)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        make_executable(address, len(page))
        native_cpuid = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)(address)
        xgetbv = ctypes.CFUNCTYPE(ctypes.c_uint32)(address + len(CPUID))

        @cache  # In a virtual machine, each one traps.
        def cpuid(leaf: int, subleaf: int) -> list[int]:
            registers, first = (ctypes.c_uint32 * 4)(), leaf & EXTENDED_LEAVES
            # Past its last leaf, a processor answers with the contents of another.
            if leaf == first or leaf <= cpuid(first, 0)[_EAX]:
                native_cpuid(leaf, subleaf, registers)
            return list(registers)

        enabled = xgetbv() if cpuid(1, 0)[_ECX] & OSXSAVE else 0
        features = frozenset(
            name
            for leaf, subleaf, register, state, bits in X86_FEATURES
            for name, bit in bits.items()
            if enabled & state == state and cpuid(leaf, subleaf)[register] >> bit & 1
        )
        brand = b"".join(struct.pack("<4I", *cpuid(EXTENDED_LEAVES + part, 0)) for part in (2, 3, 4))
        vendor = struct.pack("<3I", *(cpuid(0, 0)[register] for register in (_EBX, _EDX, _ECX)))
        version = cpuid(1, 0)[_EAX]
    name = brand.decode("latin-1").strip("\0 ") or "x86_64"
    return Processor(name, features, vendor.decode("latin-1"), (version >> 8 & 0xF) + (version >> 20 & 0xFF))


def _sysctl(name: str) -> bytes:
    """Empty if this version of macOS has no such entry."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = libc().sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def request_amx() -> bool:
    """Asks Linux to make room for AMX's registers in this process's threads."""
    return libc().syscall(*map(ctypes.c_long, AMX_REQUEST)) == 0


# Limits on cores and memory

_PROCESS = "/proc/self"
_CORES = "/sys/devices/system/cpu"
_LARGE_CORE_SHARE = (
    0.6  # Of the fastest core's capacity. Below it, a core's last task would hold up each step.
)


def _read(path: str) -> str:
    """Empty if this system has no such file."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


@cache
def _cgroup_mounts(process: str) -> list[tuple[str, list[str], str, str]]:
    """Each one's version, options, root and folder. Unlike groups and limits, they are read only once."""
    mounts = []
    for line in _read(f"{process}/mountinfo").split("\n"):
        mount, _, filesystem = line.partition(" - ")
        if filesystem.startswith("cgroup"):
            root, folder = map(_unescaped, mount.split(" ")[3:5])
            fields = filesystem.split(" ")
            mounts.append((fields[0], fields[-1].split(","), root, folder))
    return mounts


def _cgroup_folders(controller: str) -> Iterator[str]:
    """This process's groups, of version 1 and 2, and those above them: a limit on any of them holds."""
    groups = {}
    for line in _read(f"{_PROCESS}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = path
    for kind, options, root, folder in _cgroup_mounts(_PROCESS):
        if kind not in groups or (kind == "cgroup" and controller not in options):
            continue
        parts = os.path.relpath(groups[kind], root).split("/")  # A container mounts only its own subtree.
        if ".." not in parts:
            yield from accumulate([folder, *(f"/{part}" for part in parts if part != ".")])


def _unescaped(field: str) -> str:
    return re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), field) if "\\" in field else field


def _large_cores() -> int:
    """Of those that this process may run on. Linux moves busy threads to them by itself."""
    if not hasattr(os, "sched_getaffinity"):
        return int.from_bytes(_sysctl("hw.perflevel0.logicalcpu"), "little") or os.cpu_count() or 1
    allowed = os.sched_getaffinity(0)
    if architecture() == "x86_64":
        return len(allowed)
    capacities = [int(_read(f"{_CORES}/cpu{number}/cpu_capacity") or 0) for number in allowed]
    least = _LARGE_CORE_SHARE * max(capacities)
    return sum(capacity >= least for capacity in capacities)


def usable_cores() -> int:
    """The cores that this process may run on, less any little ones, or its cgroups' quota if that is less."""
    cores = _large_cores()
    for folder in _cgroup_folders("cpu"):
        limit = _read(f"{folder}/cpu.max") or _read(f"{folder}/cpu.cfs_quota_us")
        if limit[:1].isdecimal():  # Neither "max" nor -1.
            quota, period = map(int, f"{limit} {_read(f'{folder}/cpu.cfs_period_us')}".split())
            cores = min(cores, math.ceil(quota / period))
    return cores


class MemoryLimit(NamedTuple):
    nbytes: int
    remedy: str


def _ulimits() -> list[MemoryLimit]:
    import resource  # Windows has none.

    return [
        MemoryLimit(nbytes, f"raise `ulimit {flag}`")
        for flag, kind in (("-v", resource.RLIMIT_AS), ("-d", resource.RLIMIT_DATA))
        if (nbytes := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]


def has_ulimit() -> bool:
    return bool(_ulimits())


def memory_limit() -> MemoryLimit:
    """The most memory that this process can have: the machine's, or less under a cgroup or `ulimit`."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = [MemoryLimit(physical, "use a machine with more memory"), *_ulimits()]
    for folder in _cgroup_folders("memory"):
        limit = _read(f"{folder}/memory.max") or _read(f"{folder}/memory.limit_in_bytes")
        if limit[:1].isdecimal():
            limits.append(MemoryLimit(int(limit), "raise the memory limit of its container or cgroup"))
    return min(limits)


# Running out of memory

_LARGEST_LIBRARY = 256 * MIB  # LLVM's, with room to spare.
_M_ARENA_MAX = -8
_reserve: list[mmap.mmap] = []  # Saying that memory has run out takes a little.


def out_of_memory() -> LimitError:
    nbytes, remedy = min(_ulimits(), default=None) or memory_limit()
    return LimitError(
        f"out of memory: this process can have {nbytes // MIB:,} MiB", f"{remedy}, or use smaller shapes"
    )


def has_room(data: int = 0, code: int = 0) -> bool:
    """Whether `ulimit` leaves this many more bytes. Code counts as address space only."""
    if not has_ulimit():
        return True
    try:
        with (
            private_memory(mmap.mmap, data),
            mmap.mmap(-1, code or 1, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ),
        ):
            return True
    except (OSError, MemoryError):
        return False


def require_room(data: int, code: int = 0) -> None:
    """Comes before a call to a library that ends the process if it cannot allocate, as LLVM and BLAS do."""
    if not has_room(data, code):
        raise out_of_memory()


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether that caused this error, or one behind it. Most libraries do not say so themselves."""
    _reserve.clear()
    while error is not None:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
            return True
        # How the loader, threads and extensions fail. They name no cause, so the room that is left decides.
        is_vague = isinstance(error, OSError) and error.errno is None
        if is_vague or type(error) in (ImportError, RuntimeError, SystemError):
            return not has_room(16 * MIB, 0 if type(error) is RuntimeError else _LARGEST_LIBRARY)
        error = error.__cause__ or error.__context__
    return False


def prepare_for_ulimit() -> None:
    """Sets memory aside for the error, and stops glibc from reserving 64 MiB for each thread."""
    if has_ulimit():
        _reserve.append(private_memory(mmap.mmap, 4 * MIB))
        if hasattr(libc(), "mallopt"):
            libc().mallopt(_M_ARENA_MAX, 1)


def resident_kilobytes() -> tuple[int, int, int]:
    """RSS, its high-water mark, and PSS. Systems other than Linux give only the mark."""
    if mappings := _read(f"{_PROCESS}/smaps_rollup") or _read(f"{_PROCESS}/smaps"):
        text = _read(f"{_PROCESS}/status") + mappings
        rows = ("VmRSS", "VmHWM", "Pss")
        rss, peak, pss = (sum(map(int, re.findall(rf"\n{row}:\s*(\d+)", text))) for row in rows)
        return rss, peak, pss
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (1024 if sys.platform == "darwin" else 1)
    return peak, peak, peak
