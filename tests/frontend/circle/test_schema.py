"""Checks each declared code, tag, slot, type and default against the bindings that flatc generated."""

import importlib
import re

import pytest
from ai_edge_litert import schema_py_generated as tflite

from neurun.frontend.circle import encodings, schema
from neurun.ops.base.operator import CUSTOM_CODE, Operator
from neurun.ops.table import OPERATORS

BUILTINS = {kind.code: kind for kind in OPERATORS.values() if kind.code != CUSTOM_CODE}

NO_KERNEL_EXISTS = {"CONCAT_EMBEDDINGS", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
CUSTOM_OPERATORS = [
    "AddV2",
    "All",
    "BatchMatMulV2",
    "BroadcastTo",
    "MatrixBandPart",
    "Einsum",
    "Erf",
    "FusedBatchNormV3",
    "StatelessRandomUniform",
    "TFLite_Detection_PostProcess",
    "Convolution2DTransposeBias",
    "MaxPoolingWithArgmax2D",
    "MaxUnpooling2D",
]


def circle(name):
    return importlib.import_module(f"circle_schema.v0_10.circle.{name}")


def members(enum):
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


class Recorder:
    """Stands for a builder, and notes the slot, type and default that a generated adder passes to it."""

    def __getattr__(self, method):
        return lambda slot, _, default: self.__dict__.update(found=(slot, method[7:-4].lower(), default))


def fields(module, table):
    """By slot: the name without case or underscores, the type and the default."""
    found = {}
    for name, adder in vars(module).items():
        if match := re.fullmatch(f"{table}Add([A-Z].*)", name):
            adder(recorder := Recorder(), 0)
            slot, kind, default = recorder.found
            found[slot] = match[1].lower(), kind, default
    return found


def builtin_names():
    return members(tflite.BuiltinOperator) | members(circle("BuiltinOperator").BuiltinOperator)


def test_every_builtin_is_in_the_table_or_refused_by_name():
    declared = schema.RARE_BUILTINS | {code: kind.name for code, kind in BUILTINS.items()}
    assert schema.RARE_BUILTINS.items() <= declared.items()
    assert declared | {CUSTOM_CODE: "CUSTOM"} == builtin_names()
    assert {name for code, name in schema.RARE_BUILTINS.items() if 0 <= code <= 161} == NO_KERNEL_EXISTS


def descendants(kind):
    return {each for child in kind.__subclasses__() for each in (child, *descendants(child))}


def test_no_two_operators_share_a_name_or_a_code():
    declared = [kind for kind in descendants(Operator) if kind.__module__.startswith("neurun.ops.")]
    names = [kind.name for kind in declared if "name" in vars(kind) and "<locals>" not in kind.__qualname__]
    assert len(names) == len(set(names))
    assert len(BUILTINS) == sum(kind.code != CUSTOM_CODE for kind in OPERATORS.values())


@pytest.mark.parametrize("name", CUSTOM_OPERATORS)
def test_known_custom_operator(name):
    assert OPERATORS[name].code == CUSTOM_CODE


def squashed(name):
    return re.sub("_|v2$|options$", "", name.lower()).removesuffix("v2")


SHARED_OPTIONS = {
    "Pool2DOptions": "POOL_2D",
    "ReducerOptions": "MEAN|SUM|REDUCE_",
    "MaximumMinimumOptions": "MAXIMUM|MINIMUM",
    "RandomOptions": "RANDOM_|MULTINOMIAL",
    "L2NormOptions": "L2_NORMALIZATION",
    "SequenceRNNOptions": "UNIDIRECTIONAL_SEQUENCE_RNN",
    "Conv3DOptions": "CONV_3D",
    "RoPEOptions": "ROPE",
}


@pytest.mark.parametrize("kind", BUILTINS.values(), ids=lambda kind: kind.name)
def test_options_are_where_the_schema_puts_them(kind):
    if not kind.tag and not kind.tag2:
        assert not any(option.slot is not None for option in kind.options.values())
        return
    union = "BuiltinOptions2" if kind.tag2 else "BuiltinOptions"
    owner = circle(union) if kind.code < 0 else tflite
    table = members(getattr(owner, union))[kind.tag2 or kind.tag]
    assert squashed(table) == squashed(kind.name) or re.search(SHARED_OPTIONS[table], kind.name)
    expected = fields(circle(table) if kind.code < 0 else tflite, table)
    for name, (slot, declared, default) in kind.options.items():
        if slot is None:
            continue
        field, stored, stored_default = expected[slot]
        assert name.replace("_", "").endswith(field)
        if stored == "uoffsettrelative":
            assert (declared == "str" or declared.endswith("[]")) and not default
        else:
            assert (declared if isinstance(declared, str) else "int8", default) == (stored, stored_default)


@pytest.mark.parametrize("name", [name for name in vars(schema) if name.endswith("Slot")])
def test_slots_of_the_file(name):
    table = name.removesuffix("Slot")
    known = [fields(tflite, table), fields(circle(table), table)]
    for field, slot in vars(getattr(schema, name)).items():
        if field.isupper():
            # Circle 0.10 has retired data_format, and generates nothing for its slot.
            names = {each[slot][0] for each in known if slot in each} | (
                {"dataformat"} if slot == 5 else set()
            )
            assert field.lower().replace("_", "") in names


def test_tensor_types_and_tags():
    types = members(tflite.TensorType) | members(circle("TensorType").TensorType)
    assert {code: name.lower() for code, name in types.items()} == schema.TYPE_NAMES
    assert encodings.DTYPES.keys() <= set(schema.TYPE_NAMES.values())
    assert {
        schema.TFLITE: tflite.QuantizationDetails.BlockwiseQuantization,
        schema.CIRCLE: circle("QuantizationDetails").QuantizationDetails.BlockwiseQuantization,
    } == schema.BLOCKWISE_TAG
