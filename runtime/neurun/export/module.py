"""The functions and constants that surround the kernels in an exported file, while they are being written."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun.backend.cpu.llvm.assembler import assemble_part, module_text
from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.linker import LinkedCode
from neurun.backend.cpu.llvm.values import Index, Pointer, Value, type_name
from neurun.backend.cpu.runtime.records import CACHE_LINE
from neurun.backend.cpu.runtime.structs import INDEX
from neurun.backend.cpu.target import Target
from neurun.ir.tensor import U8

POINTER = "pointer"
Kind = np.dtype | str  # Of a parameter or a result: a dtype, `INDEX` or `POINTER`.
Argument = Index | Pointer | str  # A number is an index, and text is a C string.

# The symbols of an exported file's data.
CONSTANTS, WEIGHTS, DATA = "constants", "weights", "data"


class Module:
    def __init__(self, target: Target, has_libc: bool) -> None:
        """With a libc, `DATA` is a table of the functions in `imports`. Without, `linux.py` defines them."""
        self.target, self.has_libc = target, has_libc
        self.functions: list[Function] = []
        self.imports: list[str] = []
        self.symbols: set[str] = set()
        self.constants = bytearray()
        self._offsets: dict[bytes, int] = {}

    def define(self, name: str, result: Kind | None = None, *parameters: Kind) -> Routine:
        self.functions.append(routine := Routine(self, name, result, parameters))
        return routine

    def offset_of(self, data: bytes, alignment: int) -> int:
        """Among the constants."""
        if self._offsets.get(data, -1) < 0 or self._offsets[data] % alignment:
            self.constants += bytes(-len(self.constants) % alignment)
            self._offsets[data] = len(self.constants)
            self.constants += data
        return self._offsets[data]

    def assembled(self) -> LinkedCode:
        outside = sorted(self.symbols - {function.name for function in self.functions})
        declarations = [f"@{name} = external hidden global i8" for name in outside]
        return assemble_part(
            "\n".join([module_text(self.functions, self.target), *declarations]), self.target
        )


class Routine(Function):
    """A function with any C signature, which may call others by name. By default it gives zero."""

    def __init__(self, module: Module, name: str, result: Kind | None, parameters: Sequence[Kind]) -> None:
        super().__init__(name, module.target, 0)
        self.module, self._result = module, result
        self.parameters = [self._typed(f"%a{position}", kind) for position, kind in enumerate(parameters)]

    def __str__(self) -> str:
        result = self._type_name(self._result)
        end = "ret void" if self._result is None else f"ret {result} zeroinitializer"
        return self._definition(result, self.parameters, end)

    def _dtype(self, kind: Kind) -> np.dtype:
        return kind if isinstance(kind, np.dtype) else self.index

    def _type_name(self, kind: Kind | None) -> str:
        return "void" if kind is None else "ptr" if kind is POINTER else type_name(self._dtype(kind))

    def _typed(self, text: str, kind: Kind) -> Any:
        return Pointer(self, text, U8) if kind is POINTER else Value(self, text, self._dtype(kind))

    def operand(self, argument: Argument) -> Value | Pointer:
        if isinstance(argument, str):
            return self.text(argument)
        return self.constant(argument) if isinstance(argument, int) else argument

    def give(self, result: Value | Pointer | None = None, condition: Value | bool = True) -> None:
        for _ in self.when(condition):
            self.line("ret void" if result is None else f"ret {result}")
            self._start(self._name())

    def symbol(self, name: str) -> Pointer:
        self.module.symbols.add(name)
        return Pointer(self, f"@{name}", U8)

    def libc(self, name: str) -> Pointer:
        if not self.module.has_libc:
            return self.symbol(f"libc.{name}")
        if name not in self.module.imports:
            self.module.imports.append(name)
        return self.symbol(DATA).of(self.index).at(self.module.imports.index(name)).load_pointer()

    def run(self, function: str | Pointer, *arguments: Argument, gives: Kind | None = None) -> Any:
        callee = self.symbol(function) if isinstance(function, str) else function
        listed = ", ".join(str(self.operand(each)) for each in arguments)
        call = f"call {self._type_name(gives)} {callee.text}({listed})"
        return self.line(call) if gives is None else self._typed(self.effect(call, U8).text, gives)

    def table(self, array: np.ndarray) -> Pointer:
        return self.symbol(CONSTANTS).at(self.module.offset_of(array.tobytes(), CACHE_LINE))

    def text(self, text: str) -> Pointer:
        return self.symbol(CONSTANTS).at(self.module.offset_of(text.encode() + b"\0", 1))

    def variable(self, initial: Index | Pointer) -> Pointer:
        """A place on the stack."""
        value = self.operand(initial)
        slot = self.local(self.index if isinstance(value, Pointer) else value.dtype, 1)
        self.line(f"store {value}, {slot}")
        return slot

    def address(self, pointer: Pointer) -> Value:
        return self.pure(f"ptrtoint {pointer} to {self._type_name(INDEX)}", self.index)

    def copy(self, target: Pointer, source: Pointer, size: Index) -> None:
        if size != 0 and target != source:
            self.run(self.libc("memmove"), target, source, size)

    def clear(self, target: Pointer, size: Index) -> None:
        self.run(self.libc("memset"), target, 0, size)
