"""Finds the OpenCL device, reads its limits and builds programs for it."""

from __future__ import annotations

import ctypes
import os
import platform
import warnings
import weakref
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, cast

from neurun.backend.opencl.target import OpenclTarget
from neurun.compiling import checkpoint
from neurun.errors import ConfigError, NeurunError, RunError
from neurun.plan.backend import Progress
from neurun.system import MIB, has_room, memory_limit, out_of_memory, require_room, usable_cores

if TYPE_CHECKING:
    import pyopencl

OPTIONS = ["-cl-std=CL1.2", "-w"]
PROBE = "kernel void probe(global float* x) { x[0] = sqrt(x[1] * x[2] + x[3]) / x[4]; }"
_BLANKS = b"\0\n "
_BUILD_BYTES = 448 * MIB  # For each program: PoCL takes 256 MiB beside its compiler, and crashes without.
OPTION_VARIABLES = (  # pyopencl and the drivers add these to a build's options.
    "PYOPENCL_BUILD_OPTIONS",
    "POCL_EXTRA_BUILD_FLAGS",
    "AMD_OCL_BUILD_OPTIONS",
    "AMD_OCL_BUILD_OPTIONS_APPEND",
    "CLOVER_EXTRA_BUILD_OPTIONS",
    "OCLGRIND_BUILD_OPTIONS",
)
_FIND_EXTENSION = "clGetExtensionFunctionAddressForPlatform"
_LOCATION_HOST_NV = 1
_INSTALL = (
    "install your GPU's OpenCL driver, or PoCL to run on the CPU "
    "(apt install pocl-opencl-icd, or conda install -c conda-forge pocl-cpu)"
)


class _DriverState:
    """Its threads and its channel to the device stay with the process that started it."""

    def __init__(self) -> None:
        self.started = self.inherited = False
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self._held: list[object] = []  # Across a fork, since the child's other hooks may drop them first.
        os.register_at_fork(
            before=lambda: self._held.extend(self.users),
            after_in_parent=self._held.clear,
            after_in_child=self._abandon,
        )

    def _abandon(self) -> None:
        self.inherited = self.started
        for user in self._held:  # Releasing their buffers here would hang, or take them from the parent.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(user))

    def check(self, kind: type[NeurunError]) -> None:
        if self.inherited:
            raise kind(
                "OpenCL cannot be used in a process that was forked after it was opened",
                hint="start workers with multiprocessing's spawn method, or open it only after the fork",
            )


_driver = _DriverState()


class _Reporting:
    """Turns the driver's errors into ours. It can be entered again, in less time than a generator takes."""

    def __init__(self, failure: str, kind: type[RunError]) -> None:
        self._failure, self._kind = failure, kind

    def __enter__(self) -> None:
        _driver.check(RunError)

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            return
        import pyopencl as cl

        if isinstance(error, cl.Error):
            raise self._kind(
                f"{self._failure}: {str(error)[:2000]}",
                hint="free some of its memory, update its driver or use the cpu backend",
            ) from None


class Device:
    def __init__(self, handle: pyopencl.Device) -> None:
        self.handle = handle
        self.add_user(self)
        self.name = f"{handle.name.strip()} (driver {handle.driver_version.strip()})"
        self._versions = (handle.platform.name, handle.platform.version, handle.version)

    @property
    def identity(self) -> tuple[object, ...]:
        """All that a built program depends on. Some drivers never change their own version."""
        return self.name, self._versions, self.target, [os.environ.get(each) for each in OPTION_VARIABLES]

    def add_user(self, user: object) -> None:
        """Names an object that holds some of the driver's own."""
        _driver.users.add(user)

    @cached_property
    def context(self) -> pyopencl.Context:
        import pyopencl as cl

        return cl.Context([self.handle])

    @cached_property
    def target(self) -> OpenclTarget:
        import pyopencl as cl

        handle, extensions = self.handle, self.handle.extensions.split()
        largest_group = min(handle.max_work_group_size, handle.max_work_item_sizes[0])
        target = OpenclTarget(
            group=min(64, 1 << largest_group.bit_length() - 1),
            slots=handle.max_compute_units * (8 if handle.type & cl.device_type.GPU else 2),
            local_bytes=min(handle.local_mem_size, 16384),
            buffer_bytes=handle.max_mem_alloc_size,
            float64="cl_khr_fp64" in extensions,
            exact_division=bool(handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        )
        if not self._nvidia_architecture or handle.compute_capability_major_nv < 8:
            return target
        return target._replace(
            group=256,
            slots=handle.max_compute_units,
            local_bytes=handle.local_mem_size,
            chained=True,
            # The host raises its flags with plain stores, which only x86 keeps in order.
            reaches_host="cl_nv_create_buffer" in extensions and platform.machine() in ("x86_64", "AMD64"),
            ptx=True,
            tensor_cores=True,
        )

    def host_buffer(self, size: int, for_kernels: bool) -> pyopencl.Buffer:
        """Pinned memory. NVIDIA's driver would give kernels a copy of an ordinary such buffer."""
        import pyopencl as cl

        if not (for_kernels and self.target.reaches_host):
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
        pointer, flags, status = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int32()
        find = ctypes.CFUNCTYPE(pointer, pointer, ctypes.c_char_p)((_FIND_EXTENSION, _loader()))
        signature = ctypes.CFUNCTYPE(pointer, pointer, flags, flags, ctypes.c_size_t, pointer, pointer)
        create = signature(find(self.handle.platform.int_ptr, b"clCreateBufferNV"))
        access = cl.mem_flags.READ_WRITE
        handle = create(self.context.int_ptr, access, _LOCATION_HOST_NV, size, None, ctypes.byref(status))
        if status.value:
            raise MemoryError
        return cast("pyopencl.Buffer", cl.Buffer.from_int_ptr(handle, retain=False))

    def launcher(
        self, queue: pyopencl.CommandQueue, kernel: pyopencl.Kernel, items: int, group: int
    ) -> Callable[[], None]:
        """pyopencl has the driver make an event for every launch, which takes a quarter of its time."""
        import pyopencl as cl

        handles = (ctypes.c_void_p(each.int_ptr) for each in (queue, kernel))
        sizes = (ctypes.byref(ctypes.c_size_t(each)) for each in (items, group))
        enqueue = partial(_loader().clEnqueueNDRangeKernel, *handles, 1, None, *sizes, 0, None, None)

        def launch() -> None:
            if enqueue():  # Asked again, pyopencl puts the error in words.
                cl.enqueue_nd_range_kernel(queue, kernel, (items,), (group,))

        return launch

    def reporting(self, action: str, kind: type[RunError] = RunError) -> _Reporting:
        return _Reporting(f"{self.name} could not {action}", kind)

    def build(
        self, sources: list[str], target: OpenclTarget, progress: Progress | None = None
    ) -> list[bytes]:
        """Compiles programs side by side."""
        options = [*OPTIONS, "-cl-fp32-correctly-rounded-divide-sqrt"] if target.exact_division else OPTIONS
        require_room(_BUILD_BYTES)
        workers = max(1, min(usable_cores(), memory_limit().nbytes // (2 * _BUILD_BYTES)))
        workers = workers if has_room(workers * _BUILD_BYTES) else 1
        binaries: dict[str, bytes] = {}

        def collect(built: Generator[tuple[str, bytes], None, None]) -> None:
            with closing(built):
                for source, binary in built:
                    binaries[source] = binary
                    if progress:
                        progress(len(binaries), len(sources))

        with self.reporting("compile a kernel"), _quietly():
            collect(self._build_in_processes(sources, options, workers))
            collect(
                self._build_in_driver([each for each in sources if each not in binaries], options, workers)
            )
        return [binaries[source] for source in sources]

    @property
    def _nvidia_architecture(self) -> str | None:
        if "NVIDIA" not in self.handle.platform.name:
            return None
        return f"sm_{self.handle.compute_capability_major_nv}{self.handle.compute_capability_minor_nv}"

    def _build_in_processes(
        self, sources: list[str], options: list[str], workers: int
    ) -> Generator[tuple[str, bytes], None, None]:
        """NVIDIA's driver builds one program at a time, and gives PTX that each load must compile again.

        Its compilers can be run without it, and are trusted if they give a probe the driver's own PTX.
        What they fail at, or it does not accept, is left out.
        """
        import pyopencl as cl

        from neurun.backend.opencl.runtime import nvidia_compiler
        from neurun.backend.opencl.runtime.processes import Compilations

        architecture = self._nvidia_architecture
        if not (architecture and Compilations.possible()) or os.environ.get("PYOPENCL_BUILD_OPTIONS"):
            return
        script, arguments = nvidia_compiler.__file__, [architecture, *options]
        with (
            Compilations(script, ["cubin", *arguments], sources, workers) as binaries,
            Compilations(script, ["ptx", *arguments], [PROBE], 1) as probes,
        ):
            # This also makes the context, which takes over a second that passes while they work.
            ((_, drivers),) = self._build_in_driver([PROBE], options, 1)
            if [each.rstrip(_BLANKS) for each in probes] != [drivers.rstrip(_BLANKS)]:
                return
            for source, binary in zip(sources, binaries, strict=True):
                with suppress(cl.Error):
                    if binary and self.load([binary]):
                        yield source, binary

    def _build_in_driver(
        self, sources: list[str], options: list[str], workers: int
    ) -> Generator[tuple[str, bytes], None, None]:
        from concurrent.futures import ThreadPoolExecutor

        import pyopencl as cl

        def binary(program: pyopencl.Program) -> bytes:
            # The plan cache keeps the binary, so pyopencl's own cache would be a second copy.
            return bytes(program.build(options, cache_dir=False).binaries[0])  # type: ignore[arg-type]

        checkpoint()
        with ThreadPoolExecutor(workers) as pool:
            programs = [cl.Program(self.context, source) for source in sources]
            yield from zip(sources, pool.map(binary, programs), strict=True)

    def load(self, binaries: list[bytes]) -> list[pyopencl.Program]:
        import pyopencl as cl

        with _quietly():
            return [cl.Program(self.context, [self.handle], [each]).build() for each in binaries]


@cache
def _loader() -> ctypes.CDLL:
    """The OpenCL library that pyopencl uses."""
    import pyopencl as cl

    return ctypes.CDLL("OpenCL" if os.name == "nt" else cl._cl.__file__)


def _quietly() -> warnings.catch_warnings:
    """Drivers log remarks even about clean builds, and pyopencl turns any log into a warning."""
    import pyopencl as cl

    return warnings.catch_warnings(action="ignore", category=cl.CompilerWarning)


def open_device() -> Device:
    """The one that PYOPENCL_CTX names; otherwise the first GPU, or failing that the first device."""
    _driver.check(ConfigError)
    return _open(os.environ.get("PYOPENCL_CTX", ""))


@cache
def _open(choice: str) -> Device:
    # A driver that lacks room for its compiler and its threads hides its devices, or ends the process.
    if not has_room((64 + 32 * usable_cores()) * MIB, code=256 * MIB):
        raise ConfigError(*out_of_memory().args)
    try:
        import pyopencl as cl
    except ImportError as error:
        raise ConfigError(f"pyopencl cannot be imported ({error})", hint="pip install pyopencl") from None

    _driver.started = True
    found: dict[str, pyopencl.Device] = {}
    with suppress(cl.Error):  # The loader reports "no platforms" and "no devices" as errors.
        for number, vendor in enumerate(cl.get_platforms()):
            with suppress(cl.Error):
                found |= {f"{number}:{position}": each for position, each in enumerate(vendor.get_devices())}
    if not found and not has_room(code=64 << 30):  # GPU drivers reserve address space by the gigabyte.
        raise ConfigError("no OpenCL device was found", hint=f"lift `ulimit -v`, or {_INSTALL}")
    if not found:
        raise ConfigError("no OpenCL device was found", hint=_INSTALL)
    if not choice:
        return Device(min(found.values(), key=lambda each: not each.type & cl.device_type.GPU))
    try:
        return Device(cl.choose_devices(interactive=False, answers=choice.split(":"))[0])
    except (cl.Error, RuntimeError):
        choices = ", ".join(f"{key} ({each.name.strip()})" for key, each in found.items())
        raise ConfigError(f"PYOPENCL_CTX={choice} names no device", hint=f"choose from {choices}") from None
