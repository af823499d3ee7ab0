"""Linux's system calls, and the part of libc that the static executable has for itself."""

from __future__ import annotations

import struct

from neurun.backend.cpu.llvm.linker import AARCH64_JUMP, ARM_JUMP, X86_CALL, LinkedCode, SymbolUse
from neurun.backend.cpu.llvm.values import Value
from neurun.backend.cpu.runtime.structs import INDEX
from neurun.backend.cpu.runtime.teamwork import Teamwork
from neurun.backend.cpu.target import Target
from neurun.export.module import DATA, POINTER, Argument, Module, Routine
from neurun.ir.tensor import I32, U8
from neurun.system import CPUID, MIB, XGETBV

_ARCHITECTURES = ("x86_64", "aarch64", "armv7")
_NUMBERS = {
    "read": (0, 63, 3),
    "write": (1, 64, 4),
    "close": (3, 57, 6),
    "openat": (257, 56, 322),
    "renameat": (264, 38, 329),
    "unlinkat": (263, 35, 328),
    "mmap": (9, 222, 192),
    "madvise": (28, 233, 220),
    "futex": (202, 98, 240),
    "ppoll": (271, 73, 336),
    "getpid": (39, 172, 20),
    "sched_yield": (24, 124, 158),
    "sched_getaffinity": (204, 123, 242),
    "clock_gettime": (228, 113, 263),
    "exit_group": (231, 94, 248),
}
_LAST_ERROR = 4095  # A system call gives an error's number, negated.
_READ_WRITE, _PRIVATE_ANONYMOUS = 0x3, 0x22
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129  # Within this process.
_NEW_THREAD = 0x50F00  # CLONE_VM, FS, FILES, SIGHAND, THREAD and SYSVSEM.
_STACK_BYTES = MIB


def _words(text: str) -> bytes:
    return b"".join(struct.pack("<I", int(word, 16)) for word in text.split())


# llvmlite assembles only the host's instructions, so what LLVM IR cannot say is spelled out:
#   _start                                    calls main(stack)
#   system_call(words)                        takes the call's number, and then its six arguments
#   clone(flags, stack, function, argument)   has the new thread call function(argument), and then exit
_STUBS = {
    "x86_64": {
        "_start": bytes.fromhex("4889e7 e800000000"),  # mov rdi, rsp; call main
        "system_call": bytes.fromhex(
            "488b07 488b7710 488b5718 4c8b5720 4c8b4728 4c8b4f30 488b7f08"  # rax, rsi, rdx, r10, r8, r9, rdi
            "0f05 c3"  # syscall; ret
        ),
        "clone": bytes.fromhex(
            "4989c8 b838000000 0f05"  # mov r8, rcx; mov eax, 56; syscall
            "85c0 7401 c3"  # test eax, eax; jz +1; ret
            "4c89c7 ffd2 b83c000000 0f05"  # mov rdi, r8; call rdx; mov eax, 60; syscall
        ),
        "cpuid": CPUID,
        "xgetbv": XGETBV,
    },
    "aarch64": {
        "_start": _words("910003e0 14000000"),  # mov x0, sp; b main
        "system_call": _words("f9400008 a9418c02 a9429404 a9408400 d4000001 d65f03c0"),  # x8, x0-x5; svc; ret
        "clone": _words(
            "d2801b88 d4000001 b4000040 d65f03c0 "  # mov x8, 220; svc; cbz x0, +8; ret
            "aa0303e0 d63f0040 d2800ba8 d4000001"  # mov x0, x3; blr x2; mov x8, 93; svc
        ),
    },
    "armv7": {
        "_start": _words("e1a0000d eafffffe"),  # mov r0, sp; b main
        "system_call": _words("e92d40b0 e5907000 e990003f ef000000 e8bd80b0"),  # push; r7, r0-r5; svc; pop
        "clone": _words(
            "e92d4080 e3a07078 ef000000 "  # push {r7, lr}; mov r7, 120; svc
            "e3500000 18bd8080 "  # cmp r0, 0; popne {r7, pc}
            "e1a00003 e12fff32 e3a07001 ef000000"  # mov r0, r3; blx r2; mov r7, 1; svc
        ),
    },
}
_JUMPS_TO_MAIN = {
    "x86_64": SymbolUse(4, X86_CALL, "main", -4),
    "aarch64": SymbolUse(4, AARCH64_JUMP, "main"),
    "armv7": SymbolUse(4, ARM_JUMP, "main"),
}


def stubs(target: Target, has_libc: bool) -> LinkedCode:
    image, entries = b"", {}
    for name, code in _STUBS[target.architecture].items():
        if not (has_libc and name in ("_start", "clone")):
            entries[name] = len(image)
            image += code
    return LinkedCode(image, entries, () if has_libc else (_JUMPS_TO_MAIN[target.architecture],))


def system_call(f: Routine, call: str | int, *arguments: Argument) -> Value:
    if isinstance(call, str):
        call = _NUMBERS[call][_ARCHITECTURES.index(f.module.target.architecture)]
    words = f.local(f.index, 7)
    for position, argument in enumerate((call, *arguments)):
        f.line(f"store {f.operand(argument)}, {words.at(position)}")
    return f.run("system_call", words, gives=INDEX)


def define_libc(module: Module) -> None:
    """`main` must first store the address of the auxiliary vector in `DATA`. Nothing is freed or joined."""
    for define in (_memmove, _memset, _calloc, _getauxval, _threads, _mutex, _condition):
        define(module)
    f = module.define("libc.clock_gettime", I32, I32, POINTER)
    f.give(system_call(f, "clock_gettime", f.parameters[0].cast(f.index), f.parameters[1]).cast(I32))
    system_call(module.define("libc.sched_yield", I32), "sched_yield")


def _memmove(module: Module) -> None:
    f = module.define("libc.memmove", None, POINTER, POINTER, INDEX)
    target, source, size = f.parameters
    for _ in f.when(source.precedes(target) & target.precedes(source.at(size))):
        for place in (size - done - 1 for done in f.each(size)):
            target.at(place).store(source.at(place).load())
        f.give()
    for start in (block * 64 for block in f.each(size >> 6)):
        target.at(start).store(source.at(start).load(64))
    for place in f.each(size, size & -64):
        target.at(place).store(source.at(place).load())


def _memset(module: Module) -> None:
    f = module.define("libc.memset", None, POINTER, INDEX, INDEX)
    target, value, size = f.parameters
    for block in f.each(size >> 6):
        target.at(block * 64).store(value.cast(U8).spread(64))
    for place in f.each(size, size & -64):
        target.at(place).store(value)


def _calloc(module: Module) -> None:
    f = module.define("libc.calloc", POINTER, INDEX, INDEX)
    count, size = f.parameters
    start = system_call(f, "mmap", 0, (count * size).maximum(1), _READ_WRITE, _PRIVATE_ANONYMOUS, -1, 0)
    f.give(f.variable(start).load_pointer(), (start >= 0) | (start < -_LAST_ERROR))


def _getauxval(module: Module) -> None:
    f = module.define("libc.getauxval", INDEX, INDEX)
    cursor = f.variable(f.symbol(DATA).load_pointer())
    for end in f.forever():
        entry = cursor.load_pointer().of(f.index)
        f.leave(end, entry.load().equals(0))
        f.give(entry.at(1).load(), entry.load().equals(f.parameters[0]))
        cursor.store_pointer(entry.at(2))


def _threads(module: Module) -> None:
    f = module.define("libc.pthread_create", I32, *[POINTER] * 4)
    _, _, function, argument = f.parameters
    stack = f.run("libc.calloc", 1, _STACK_BYTES, gives=POINTER)
    f.exit(1, stack.is_null())
    f.exit(1, f.run("clone", _NEW_THREAD, stack.at(_STACK_BYTES), function, argument, gives=INDEX) < 0)


def _mutex(module: Module) -> None:
    """It is held for a few instructions at a time, so no thread sleeps on it."""
    f = module.define("libc.pthread_mutex_lock", I32, POINTER)
    for _ in f.forever():
        f.exit(0, Teamwork(f, module.target).update("xchg", f.parameters[0].of(f.index), 1).equals(0))
        system_call(f, "sched_yield")
    f = module.define("libc.pthread_mutex_unlock", I32, POINTER)
    Teamwork(f, module.target).update("xchg", f.parameters[0].of(f.index), 0)


def _condition(module: Module) -> None:
    """A count of broadcasts."""
    f = module.define("libc.pthread_cond_wait", I32, POINTER, POINTER)
    condition, mutex = f.parameters
    seen = Teamwork(f, module.target).read(condition.of(I32))
    f.run("libc.pthread_mutex_unlock", mutex, gives=I32)
    system_call(f, "futex", condition, _FUTEX_WAIT, seen.cast(f.index), 0)
    f.run("libc.pthread_mutex_lock", mutex, gives=I32)
    f = module.define("libc.pthread_cond_broadcast", I32, POINTER)
    Teamwork(f, module.target).update("add", f.parameters[0].of(I32), f.constant(1, I32))
    system_call(f, "futex", f.parameters[0], _FUTEX_WAKE, 2**31 - 1)
