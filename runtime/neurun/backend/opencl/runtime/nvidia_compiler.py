"""A script that turns OpenCL C into machine code with the two compilers that NVIDIA's driver ships.

    python nvidia_compiler.py ptx|cubin ARCHITECTURE OPTION... < SOURCE > RESULT

It opens no device and imports nothing of ours, so it starts in milliseconds. If it fails, it writes nothing.
"""

import sys
from ctypes import CDLL, byref, c_char_p, c_size_t, c_void_p, create_string_buffer


def _check(status: int) -> None:
    if status:
        sys.exit(f"the compiler gave status {status}")


def ptx_of(source: bytes, architecture: str, options: list[str]) -> bytes:
    """The call that the driver makes for `clBuildProgram`. It is undocumented, and not safe in threads."""
    library, log, ptx = CDLL("libnvidia-nvvm.so.4"), c_char_p(), c_char_p()
    line = " ".join([*options, "-cl-nv-arch", architecture, "-cl-nv-cstd=CL1.2", "-nv-m64"]).encode()
    text, length = c_char_p(source), c_size_t(len(source))
    _check(library.NvCliCompileProgram(byref(text), 1, byref(length), line, byref(log), byref(ptx)))
    assert ptx.value
    return ptx.value


def cubin_of(ptx: bytes, architecture: str) -> bytes:
    """By the PTX Compiler API."""
    library, compiler, size = CDLL("libnvidia-ptxjitcompiler.so.1"), c_void_p(), c_size_t()
    _check(library.nvPTXCompilerCreate(byref(compiler), c_size_t(len(ptx)), ptx))
    _check(library.nvPTXCompilerCompile(compiler, 1, byref(c_char_p(f"--gpu-name={architecture}".encode()))))
    _check(library.nvPTXCompilerGetCompiledProgramSize(compiler, byref(size)))
    cubin = create_string_buffer(size.value)
    _check(library.nvPTXCompilerGetCompiledProgram(compiler, cubin))
    return cubin.raw


def main(result: str, architecture: str, *options: str) -> None:
    ptx = ptx_of(sys.stdin.buffer.read(), architecture, list(options))
    sys.stdout.buffer.write(ptx if result == "ptx" else cubin_of(ptx, architecture))


if __name__ == "__main__":
    main(*sys.argv[1:])
