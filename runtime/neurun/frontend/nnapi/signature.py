"""The notation of the table of operations, and the matching of operands against it.

A form lists the inputs, then `->` and the outputs, as in `x:FQ@ block_size:p | nchw:b -> y:=@`. The lists may
stop at any `|`. Each entry is a name, a colon, and the kinds of operand that it takes:

- capitals are tensors (`TENSORS`), and `=` is the type of the form's first operand named `x`;
- a small letter is a constant (`CONSTANTS`), which the translation receives as a Python value;
- `?` lets the operand be omitted, and `@` marks an image, whose axes follow `nchw`;
- `*4` stands for four such operands, and `*` for as many as there are.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from neurun.frontend.nnapi.operands import FuseCode, Operand, OperandType, PaddingCode
from neurun.ops.base.common import Activation, Padding
from neurun.ops.base.operator import OperandError

_T = OperandType
TENSORS = {
    "F": (_T.TENSOR_FLOAT32, _T.TENSOR_FLOAT16),
    "Q": (_T.TENSOR_QUANT8_ASYMM, _T.TENSOR_QUANT8_ASYMM_SIGNED),
    "W": (_T.TENSOR_QUANT8_SYMM, _T.TENSOR_QUANT8_SYMM_PER_CHANNEL),
    "S": (_T.TENSOR_QUANT16_SYMM,),
    "U": (_T.TENSOR_QUANT16_ASYMM,),
    "I": (_T.TENSOR_INT32, _T.INT32),
    "B": (_T.TENSOR_BOOL8,),
    "A": tuple(_T),
}


class Constant(NamedTuple):
    types: tuple[OperandType, ...]
    meaning: str
    read: Callable[[Any], Any]  # Gives None for a value that is not allowed.


_INTEGERS = (_T.INT32, _T.UINT32, _T.TENSOR_INT32)
_FUSED = {int(code): Activation(code) for code in FuseCode}
_PADDINGS = {int(code): Padding[code.name] for code in PaddingCode}
CONSTANTS = {
    "i": Constant(_INTEGERS, "an integer", int),
    "n": Constant(_INTEGERS, "0 or more", lambda value: value if value >= 0 else None),
    "p": Constant(_INTEGERS, "1 or more", lambda value: value if value >= 1 else None),
    "f": Constant((_T.FLOAT32, _T.FLOAT16, _T.TENSOR_FLOAT32), "a number", float),
    "b": Constant((_T.BOOL, _T.TENSOR_BOOL8), "true or false", bool),
    "k": Constant(_INTEGERS, "an integer", lambda value: value > 0),
    "m": Constant(_INTEGERS, "0 or 1", {0: 0, 1: 1}.get),
    "c": Constant(_INTEGERS, "a padding code (1 or 2)", _PADDINGS.get),
    "a": Constant(_INTEGERS, "a fuse code (0 to 3)", _FUSED.get),
    "r": Constant(_INTEGERS, "an activation (0 to 4, or 6)", {code: code for code in (0, 1, 2, 3, 4, 6)}.get),
}


class Slot(NamedTuple):
    name: str
    kinds: str
    optional: bool
    image: bool
    listed: bool  # One of several under its name.

    def types(self, main: OperandType | None) -> list[OperandType]:
        if self.kinds in CONSTANTS:
            return list(CONSTANTS[self.kinds].types)
        same = (main,) if main is not None else ()
        return [each for kind in self.kinds for each in (same if kind == "=" else TENSORS[kind])]


class Argument(NamedTuple):
    slot: Slot
    place: str  # Such as "input 2".
    operand: Operand

    def __str__(self) -> str:
        return f"{self.place} ({self.slot.name}), which is {self.operand},"

    def read(self) -> Any:
        """The value of a constant."""
        kind, value = CONSTANTS[self.slot.kinds], self.operand.value
        if value is None or value.size != 1:
            raise OperandError(f"{self} must be a constant with one element")
        if (result := kind.read(value.item())) is None:
            raise OperandError(f"{self} must be {kind.meaning}, not {value.item()}")
        return result


class Binding(NamedTuple):
    inputs: list[Argument]
    outputs: list[Argument]

    def wrong_types(self) -> list[str]:
        main = next((each.operand.type for each in self.inputs if each.slot.name == "x"), None)
        return [
            f"{each} must be {' or '.join(dict.fromkeys(kind.name for kind in each.slot.types(main)))}"
            for each in self.inputs + self.outputs
            if each.operand.type not in each.slot.types(main) and not each.operand.omitted
        ]


def _layouts(text: str, count: int) -> Iterator[list[Slot]]:
    """The slots for each place where a list may stop. An open-ended entry grows towards `count` in all."""
    slots: list[Slot] = []
    for part in text.split("|"):
        entries = re.findall(r"(\w+):([\w=]+)(\??)(@?)(\*?)(\d*)", part)
        for name, kinds, optional, image, listed, repeats in entries:
            copies = int(repeats or (max(count - len(entries) + 1, 1) if listed else 1))
            slots = slots + [Slot(name, kinds, bool(optional), bool(image), bool(listed))] * copies
        yield slots


def _arguments(side: str, text: str, operands: Sequence[Operand]) -> list[Argument] | None:
    for slots in _layouts(text, len(operands)):
        if len(slots) == len(operands):
            return [Argument(slot, f"{side} {k}", operands[k]) for k, slot in enumerate(slots)]
    return None


def _wrong_count(side: str, texts: Sequence[str], found: int) -> OperandError:
    counts = sorted({len(slots) for text in texts for slots in _layouts(text, 0)})
    open_ended = any(re.search(r"\*(?!\d)", text) for text in texts)
    wanted = " or ".join(map(str, [*counts, "more"] if open_ended else counts))
    names = ", ".join(re.findall(r"(\w+):", texts[0]))
    return OperandError(f"its {side}s must number {wanted}, not {found} ({names})")


def bind(forms: Sequence[str], inputs: Sequence[Operand], outputs: Sequence[Operand]) -> Binding:
    """Names the operands by the form that they fit. Where two forms have one count, the types decide."""
    sides = [form.split("->") for form in forms]
    counted = [(found, after) for before, after in sides if (found := _arguments("input", before, inputs))]
    if not counted:
        raise _wrong_count("input", [before for before, _ in sides], len(inputs))
    bindings = [
        Binding(found, made) for found, after in counted if (made := _arguments("output", after, outputs))
    ]
    if not bindings:
        raise _wrong_count("output", [after for _, after in counted], len(outputs))
    binding = min(bindings, key=lambda each: len(each.wrong_types()))
    if problems := binding.wrong_types():
        raise OperandError(problems[0])
    for each in binding.inputs:
        if each.operand.omitted and not each.slot.optional:
            raise OperandError(f"{each} cannot be omitted")
        if each.slot.kinds in CONSTANTS and each.operand.value is not None:
            each.read()
    return binding
