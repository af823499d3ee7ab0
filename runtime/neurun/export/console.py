"""Generates the static executable's handling of text, files and time."""

from __future__ import annotations

from neurun.backend.cpu.llvm.values import Index, Pointer, Value
from neurun.backend.cpu.runtime.structs import INDEX
from neurun.export.linux import system_call
from neurun.export.module import POINTER, Module, Routine
from neurun.ir.tensor import BOOL, F64, I32, U8

STDIN, STDOUT, STDERR = range(3)
USAGE, FAILURE = 1, 255
LARGEST_COUNT = 10**9 - 1
_CURRENT_FOLDER = -100
_WRITE_NEW = 0xC1  # O_WRONLY, O_CREAT and O_EXCL.
MONOTONIC = 1
_ERRORS = {
    2: "No such file or directory",
    13: "Permission denied",
    20: "Not a directory",
    21: "Is a directory",
    28: "No space left on device",
    30: "Read-only file system",
}

Part = str | Pointer | Index  # Text, a C string, a whole number from 0 up, or a float64 of milliseconds.


def say(f: Routine, stream: int, *parts: Part) -> None:
    """Prints a line."""
    for part in (*parts, "\n"):
        if isinstance(part, Value) and part.dtype == F64:
            f.run("print_fixed", stream, part)
        else:
            f.run(
                "print",
                stream,
                f.run("decimal", part, 1, gives=POINTER) if isinstance(part, Value | int) else part,
            )


def fail(f: Routine, condition: Value | bool, status: int, *parts: Part) -> None:
    for _ in f.when(condition):
        say(f, STDERR, "error: ", *parts)
        system_call(f, "exit_group", status)


def allocate(f: Routine, size: Index) -> Pointer:
    """Zeros, which last as long as the process."""
    return f.run("allocate", size, gives=POINTER)


def concatenate(f: Routine, first: Pointer, *rest: Pointer | str) -> Pointer:
    for part in rest:
        first = f.run("concatenate", first, part, gives=POINTER)
    return first


def after_prefix(f: Routine, text: Pointer, prefix: Pointer | str) -> Pointer:
    """The rest of the text, or null if it starts otherwise."""
    return f.run("after_prefix", text, prefix, gives=POINTER)


def same_text(f: Routine, text: Pointer, other: Pointer | str) -> Value:
    return f.run("same_text", text, other, gives=I32).cast(BOOL)


def transfer(f: Routine, call: str, descriptor: Index, data: Pointer, size: Index) -> Value:
    """Repeats "read" or "write". Gives the count, short at a file's end, or an error's number, negated."""
    return f.run(f"{call}_all", descriptor, data, size, gives=INDEX)


def now(f: Routine) -> Pointer:
    moment = f.local(f.index, 2)
    system_call(f, "clock_gettime", MONOTONIC, moment)
    return moment


def milliseconds_since(f: Routine, start: Pointer) -> Value:
    end = now(f)
    seconds, nanoseconds = ((end.at(at).load() - start.at(at).load()).cast(F64) for at in (0, 1))
    return seconds * 1e3 + nanoseconds * 1e-6


def define_console(module: Module) -> None:
    for define in (_allocate, _strings, _numbers, _transfers, _printing, _load_file, _save_file):
        define(module)


def _allocate(module: Module) -> None:
    f = module.define("allocate", POINTER, INDEX)
    memory = f.run(f.libc("calloc"), 1, f.parameters[0], gives=POINTER)
    fail(f, memory.is_null(), FAILURE, "there is not enough memory")
    f.give(memory)


def _strings(module: Module) -> None:
    f = module.define("length", INDEX, POINTER)
    count = f.variable(0)
    for _ in f.forever():
        f.give(count.load(), f.parameters[0].at(count.load()).load().equals(0))
        count.store(count.load() + 1)

    f = module.define("concatenate", POINTER, POINTER, POINTER)
    first, second = (f.run("length", each, gives=INDEX) for each in f.parameters)
    result = allocate(f, first + second + 1)
    f.copy(result, f.parameters[0], first)
    f.copy(result.at(first), f.parameters[1], second)
    f.give(result)

    f = module.define("after_prefix", POINTER, POINTER, POINTER)
    text, prefix = f.parameters
    length = f.run("length", prefix, gives=INDEX)
    for at in f.each(length):
        f.give(f.null, text.at(at).load().differs(prefix.at(at).load()))
    f.give(text.at(length))

    f = module.define("same_text", I32, POINTER, POINTER)
    rest = after_prefix(f, *f.parameters)
    f.exit(0, rest.is_null())
    f.exit(rest.load().equals(0).cast(I32))


def _numbers(module: Module) -> None:
    f, room = module.define("decimal", POINTER, INDEX, INDEX), 24
    number, least_digits = f.parameters
    end, left = allocate(f, room + 1).at(room), [number]
    for digits in f.loop(room, 1, carry=left):
        start = end.at(0 - digits)
        start.store((left[0] % 10 + ord("0")).cast(U8))
        left[0] //= 10
        f.give(start, left[0].equals(0) & (least_digits <= digits))

    f = module.define("parse_count", INDEX, POINTER)  # -1 for anything but up to nine digits.
    text, total = f.parameters[0], [f.constant(0)]
    length = f.run("length", text, gives=INDEX)
    f.give(f.constant(-1), length.equals(0) | (length > len(str(LARGEST_COUNT))))
    for at in f.loop(length, carry=total):
        digit = text.at(at).load() - ord("0")
        f.give(f.constant(-1), digit > 9)
        total[0] = total[0] * 10 + digit.cast(f.index)
    f.give(total[0])


def _transfers(module: Module) -> None:
    for call in ("read", "write"):
        f = module.define(f"{call}_all", INDEX, INDEX, POINTER, INDEX)
        (descriptor, data, size), done = f.parameters, f.variable(0)
        for _ in f.forever():
            f.give(size, done.load().equals(size))
            moved = system_call(f, call, descriptor, data.at(done.load()), size - done.load())
            f.give((moved < 0).choose(moved, done.load()), moved <= 0)
            done.store(done.load() + moved)


def _printing(module: Module) -> None:
    f = module.define("print", None, INDEX, POINTER)
    stream, text = f.parameters
    for _ in f.when(
        (transfer(f, "write", stream, text, f.run("length", text, gives=INDEX)) < 0) & stream.equals(STDOUT)
    ):
        fail(f, True, FAILURE, "cannot write to standard output")

    f = module.define("print_fixed", None, INDEX, F64)
    stream, rounded = f.parameters[0], f.parameters[1] + 0.0005
    whole = rounded.cast(f.index)
    f.run("print", stream, f.run("decimal", whole, 1, gives=POINTER))
    f.run("print", stream, ".")
    f.run(
        "print", stream, f.run("decimal", ((rounded - whole.cast(F64)) * 1e3).cast(f.index), 3, gives=POINTER)
    )

    f = module.define("error_text", POINTER, INDEX)
    for number, text in _ERRORS.items():
        f.give(f.text(text), f.parameters[0].equals(-number))
    f.give(concatenate(f, f.text("error "), f.run("decimal", 0 - f.parameters[0], 1, gives=POINTER)))


def _fail_on_error(f: Routine, result: Value, status: int, verb: str, path: Pointer) -> None:
    for _ in f.when(result < 0):
        fail(f, True, status, f"cannot {verb} ", path, ": ", f.run("error_text", result, gives=POINTER))


def _load_file(module: Module) -> None:
    """Fills the memory, and gives the size of the file, counting up to `LARGEST_COUNT` more bytes."""
    f, chunk = module.define("load_file", INDEX, POINTER, POINTER, INDEX), 1 << 16
    path, data, size = f.parameters
    descriptor = system_call(f, "openat", _CURRENT_FOLDER, path, 0, 0)
    _fail_on_error(f, descriptor, USAGE, "read", path)
    total, spare = f.variable(transfer(f, "read", descriptor, data, size)), f.local(U8, chunk)
    _fail_on_error(f, total.load(), FAILURE, "read", path)
    for end in f.forever():
        more = transfer(f, "read", descriptor, spare, chunk)
        f.leave(end, (more <= 0) | (total.load() - size > LARGEST_COUNT))
        total.store(total.load() + more)
    system_call(f, "close", descriptor)
    f.give(total.load())


def _save_file(module: Module) -> None:
    """Whole or not at all."""
    f = module.define("save_file", None, POINTER, POINTER, INDEX)
    path, data, size = f.parameters
    partial = concatenate(
        f, path, ".", f.run("decimal", system_call(f, "getpid"), 1, gives=POINTER), ".partial"
    )
    descriptor = system_call(f, "openat", _CURRENT_FOLDER, partial, _WRITE_NEW, 0o666)
    _fail_on_error(f, descriptor, USAGE, "write", path)
    outcome = transfer(f, "write", descriptor, data, size).minimum(system_call(f, "close", descriptor))
    outcome = f.replaced(
        outcome,
        outcome >= 0,
        lambda: system_call(f, "renameat", _CURRENT_FOLDER, partial, _CURRENT_FOLDER, path),
    )
    for _ in f.when(outcome < 0):
        system_call(f, "unlinkat", _CURRENT_FOLDER, partial, 0)
    _fail_on_error(f, outcome, FAILURE, "write", path)
