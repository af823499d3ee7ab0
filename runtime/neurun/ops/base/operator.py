"""The base of all operators, and the table that they enter by being declared."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, dataclass_transform

import numpy as np

from neurun.ir.tensor import Shape

if TYPE_CHECKING:
    from neurun.ir.graph import Node
    from neurun.ir.primitives import Primitive

CUSTOM_CODE = 32

OPERATORS: dict[str, type[Operator]] = {}
"""By circle name, or by `custom_code`. Complete once `neurun.ops.table` is imported."""


class OperandError(Exception):
    """An operator cannot take its operands or options. Whoever called it adds which node it was."""


class NoLoweringError(Exception):
    """This use of an operator has no form in primitives, so it runs on `reference`."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise OperandError(problem)


class Option(NamedTuple):
    slot: int | None  # In the options table; None for a key of a custom operator's FlexBuffers map.
    kind: str | type[IntEnum]  # A NumPy type name, "str", a name with "[]" after it, or a one-byte enum.
    default: Any  # The schema's default: what a file that omits the slot means.


def option(slot: int | None, kind: str | type[IntEnum], *, default: Any) -> Any:
    return Option(slot, kind, default)


@dataclass_transform(kw_only_default=True, field_specifiers=(option,))
class Operator:
    """A kind of operator is a subclass; an instance holds one node's options.

        class Gather(Operator, name="GATHER", code=36, tag=23, inputs=2):
            axis: int = option(0, "int32", default=0)

    Class keywords set the class variables below. A class without `name` is a shared base.
    """

    name: ClassVar[str]
    code: ClassVar[int] = CUSTOM_CODE
    tag: ClassVar[int] = 0  # Of its options in the `builtin_options` union; 0 for none.
    tag2: ClassVar[int] = 0  # The same for `builtin_options_2`.
    inputs: ClassVar[int | tuple[int, int | None]] = 1  # A count, or the least and the most.
    outputs: ClassVar[int | tuple[int, int | None]] = 1
    optional: ClassVar[tuple[int, ...]] = ()  # Inputs that may be `ABSENT`.
    state: ClassVar[tuple[int, ...]] = ()  # Inputs that it updates in place.
    keys: ClassVar[tuple[str, ...]] = ()  # `OP_BACKEND_` spellings besides `name` and the class's name.
    family: ClassVar[str] = ""  # The `OP_BACKEND_` key of its family, if any.
    types: ClassVar[tuple[np.dtype, ...]] = ()  # Of its main operand; empty for any.
    main: ClassVar[int] = 0  # Which input is the main operand.
    options: ClassVar[dict[str, Option]] = {}

    # Traits, which passes and backends ask for.
    pure: ClassVar[bool] = True  # False if it must run each time, even on constant inputs.
    builtin: ClassVar[bool] = True  # False if a program supplies it.
    control_flow: ClassVar[bool] = False  # It names other subgraphs, and linking replaces it.
    resource: ClassVar[bool] = False  # It works on a variable or a hash table, and linking replaces it.
    shapes_only: ClassVar[bool] = False  # It reads no element of its inputs.
    shape_input: ClassVar[int | None] = None  # The input that gives sizes of its output.
    compiled_per_size: ClassVar[bool] = False  # Heavy enough for a plan for each output size that data gives.
    typed_by_operands: ClassVar[bool] = False  # LiteRT ignores its output's type, which files may leave out.
    planar: ClassVar[bool] = False  # Its kernels suit channel-planar images.
    copies: ClassVar[tuple[int, ...]] = ()  # Inputs whose elements its outputs hold, in any places.
    keeps_order: ClassVar[bool] = False  # Its output holds the elements of input 0, in their order.
    joins: ClassVar[bool] = False  # Its output holds the elements of all its inputs.
    combines_as: ClassVar[str] = ""  # As the body of a scatter or a windowed reduction: "add", "max"...
    whole: ClassVar[bool] = False  # Its results are whole numbers, for whole divisors.
    # Once quantised, its outputs keep the scale of its one real input, or its inputs take that of its output,
    # or each has its own. Without a rule or weights, the quantiser leaves it in float32.
    scale_rule: ClassVar[Literal["kept", "joined", "own"] | None] = None

    def __init_subclass__(cls, **declared: Any) -> None:
        for key, value in declared.items():
            setattr(cls, key, value)
        own = {key: value for key, value in vars(cls).items() if isinstance(value, Option)}
        inherited = {
            key: value for base in cls.__bases__ for key, value in vars(base).get("options", {}).items()
        }
        cls.options = inherited | own
        for key, value in own.items():
            setattr(cls, key, value.default)
        if "name" in declared:
            OPERATORS[cls.name] = cls

    def __init__(self, **options: Any) -> None:
        if unknown := options.keys() - self.options.keys():
            raise TypeError(f"{self.name} has no option {min(unknown)}")
        vars(self).update(options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in vars(self).items())})"

    def infer(self, node: Node) -> list[Shape]:
        """Checks the operands, and gives the shape of each output. The outputs' stored shapes may be stale.

        Whatever passes must be safe to lower. Reading `Tensor.value` makes a shape depend on data: if
        that input is not constant, the node is inferred again during the run, with its value set.
        """
        raise NotImplementedError

    def reference(self, node: Node, *arrays: Any) -> np.ndarray | Sequence[np.ndarray]:
        """The meaning, in NumPy, of an inferred node. An `ABSENT` input arrives as None."""
        raise NotImplementedError

    def lower(self, node: Node) -> Iterable[Primitive]:
        """The same meaning in primitives. `NotConstantError` counts as `NoLoweringError`."""
        raise NoLoweringError("it has no generated kernel")

    def input_range(self, node: Node, position: int) -> tuple[int, int] | None:
        """The least and greatest value that an integer input may hold, where not all are valid."""
        return None
