"""Turns the bytes of a circle or tflite file into a validated `Model`."""

from __future__ import annotations

import struct

from neurun import limits
from neurun.errors import ModelError, UnsupportedError
from neurun.frontend.circle import options, schema
from neurun.frontend.circle.flat import File, Table
from neurun.frontend.circle.schema import (
    MetadataSlot,
    ModelSlot,
    OperatorCodeSlot,
    OperatorSlot,
    SignatureDefSlot,
    SubGraphSlot,
    TensorMapSlot,
)
from neurun.frontend.circle.tensors import Constants, TensorList, payload
from neurun.frontend.circle.unpacked import Unpacked
from neurun.frontend.validation import validate
from neurun.ir.graph import Graph, Model, Node, Signature
from neurun.ir.tensor import ABSENT
from neurun.ops.base.operator import CUSTOM_CODE, OperandError, Operator
from neurun.ops.custom import Missing
from neurun.ops.table import OPERATORS

_ADVICE = {
    "Flex": "Flex operators need TensorFlow itself, so convert the model without SELECT_TF_OPS",
    "BCQ_": "the layout of binary-coded weights is not public, so export the model without BCQ",
    "RUN_MODEL": "RUN_MODEL calls an NPU binary, so use the model from before it was compiled",
}
_GENERAL_ADVICE = "docs/operators.md lists the supported ones, and neurun.register_operator adds a custom one"


def format_of(start: bytes | memoryview) -> bytes:
    """The identifier in a model's first eight bytes."""
    identifier = bytes(start[4:8])
    if identifier not in (schema.CIRCLE, schema.TFLITE):
        raise ModelError(
            f"this is not a circle or tflite model: its bytes 4 to 7 are {identifier!r}, not CIR0 or TFL3"
        )
    return identifier


def read_model(data: bytes | memoryview, lenient: bool = False, spool: Unpacked | None = None) -> Model:
    """Constants are views of `data`, which must stay unchanged while the model is in use, or lie in `spool`.

    With `lenient`, an unsupported operator becomes a `Missing` one instead of an error.
    """
    identifier = format_of(data)
    try:
        model = _read(File(data).root(), identifier, lenient, spool)
    except struct.error:
        raise ModelError(
            "a table of the model lies outside the file",
            "it is truncated or damaged, so copy or convert it again",
        ) from None
    validate(model)
    return model


def _read(root: Table, identifier: bytes, lenient: bool, spool: Unpacked | None) -> Model:
    limits.check_count("the number of subgraphs", root.count(ModelSlot.SUBGRAPHS), limits.MAX_SUBGRAPHS)
    subgraphs = root.tables(ModelSlot.SUBGRAPHS)
    for what, count, limit in (
        ("operators", sum(each.count(SubGraphSlot.OPERATORS) for each in subgraphs), limits.MAX_OPERATORS),
        ("tensors", sum(each.count(SubGraphSlot.TENSORS) for each in subgraphs), limits.MAX_TENSORS),
        ("buffers", root.count(ModelSlot.BUFFERS), limits.MAX_TENSORS),
        ("operator codes", root.count(ModelSlot.OPERATOR_CODES), limits.MAX_OPERATORS),
        ("signatures", root.count(ModelSlot.SIGNATURE_DEFS), limits.MAX_SUBGRAPHS),
    ):
        limits.check_count(f"the number of {what}", count, limit)
    operators = [each.tables(SubGraphSlot.OPERATORS) for each in subgraphs]
    used = {table.scalar(OperatorSlot.OPCODE_INDEX, "uint32") for tables in operators for table in tables}
    kinds = _operator_kinds(root.tables(ModelSlot.OPERATOR_CODES), used, lenient)
    marks = {each.text(MetadataSlot.NAME) for each in root.tables(ModelSlot.METADATA)}
    constants = Constants(root.tables(ModelSlot.BUFFERS), schema.WEIGHTS_ONLY in marks, spool)
    graphs = [
        _graph(subgraph, tables, kinds, constants, identifier)
        for subgraph, tables in zip(subgraphs, operators, strict=True)
    ]
    if spool:
        spool.finish()
    for node in (node for graph in graphs for node in graph.nodes):
        if hasattr(node.op, "link"):  # Its meaning depends on a subgraph that is never run.
            try:
                node.op.link(graphs)
            except OperandError as error:
                raise ModelError(f"{node}: {error}") from None
    signatures = root.tables(ModelSlot.SIGNATURE_DEFS)
    return Model(
        graphs,
        {each.text(SignatureDefSlot.SIGNATURE_KEY): _signature(each, subgraphs) for each in signatures},
    )


def _operator_kinds(codes: list[Table], used: set[int], lenient: bool) -> dict[int, type[Operator]]:
    """The operator for each code in use. Those that have none are all named in one error."""
    known: dict[int | str, type[Operator]] = {
        kind.name if kind.code == CUSTOM_CODE else kind.code: kind for kind in OPERATORS.values()
    }
    kinds, missing = {}, {}
    for index in used:
        if index >= len(codes):
            raise ModelError(f"an operator names code {index}, and the model lists {len(codes)} codes")
        # Not the larger of the two, as in LiteRT: circle's own operators have negative codes.
        code = codes[index].scalar(OperatorCodeSlot.BUILTIN_CODE, "int32")
        code = code or codes[index].scalar(OperatorCodeSlot.DEPRECATED_BUILTIN_CODE, "int8")
        key = codes[index].text(OperatorCodeSlot.CUSTOM_CODE) if code == CUSTOM_CODE else code
        if key in known:
            kinds[index] = known[key]
        elif code == CUSTOM_CODE:
            missing[index] = key if key.isidentifier() else repr(key)
        else:
            missing[index] = schema.RARE_BUILTINS.get(code, f"builtin {code}")
    if missing and not lenient:
        names = sorted(set(missing.values()))
        advice = {
            next((text for prefix, text in _ADVICE.items() if name.startswith(prefix)), _GENERAL_ADVICE)
            for name in names
        }
        raise UnsupportedError(f"unsupported operators: {', '.join(names)}", "; ".join(sorted(advice)))
    return kinds | {index: type("Missing", (Missing,), {"name": name}) for index, name in missing.items()}


def _graph(
    subgraph: Table,
    operators: list[Table],
    kinds: dict[int, type[Operator]],
    constants: Constants,
    identifier: bytes,
) -> Graph:
    if identifier == schema.CIRCLE and subgraph.scalar(SubGraphSlot.DATA_FORMAT, "int8"):
        raise UnsupportedError(
            "the model's data_format is CHANNELS_FIRST", "export it as CHANNELS_LAST, with images in NHWC"
        )
    inputs = subgraph.ints(SubGraphSlot.INPUTS)
    results = [table.ints(OperatorSlot.OUTPUTS) for table in operators]
    tensors = TensorList(
        subgraph.tables(SubGraphSlot.TENSORS), constants, identifier, set(inputs).union(*results)
    )
    nodes = []
    for index, (table, outputs) in enumerate(zip(operators, results, strict=True)):
        kind = kinds[table.scalar(OperatorSlot.OPCODE_INDEX, "uint32")]
        try:
            op = _operator(kind, table)
        except OperandError as error:
            raise ModelError(f"operator {index} ({kind.name}): {error}") from None
        operands = [ABSENT if each == -1 else tensors[each] for each in table.ints(OperatorSlot.INPUTS)]
        if hasattr(op, "private_state"):
            operands += op.private_state()
        if kind.typed_by_operands and operands and outputs:
            tensors.retype(outputs[0], operands[-1])
        node = Node(op, operands, [tensors[each] for each in outputs], index)
        if hasattr(op, "intermediates") and table.count(OperatorSlot.INTERMEDIATES):
            op.intermediates = tuple(tensors[each] for each in table.ints(OperatorSlot.INTERMEDIATES))
        nodes.append(node)
    return Graph(
        [tensors[each] for each in inputs],
        [tensors[each] for each in subgraph.ints(SubGraphSlot.OUTPUTS)],
        nodes,
        subgraph.text(SubGraphSlot.NAME),
    )


def _operator(kind: type[Operator], table: Table) -> Operator:
    if kind.code != CUSTOM_CODE:
        # The union's tags have moved between versions, so the operator code says which table this is.
        slot = OperatorSlot.BUILTIN_OPTIONS2 if kind.tag2 else OperatorSlot.BUILTIN_OPTIONS
        return options.read_builtin(kind, table.table(slot) if kind.options else None)
    raw = payload(
        table,
        OperatorSlot.CUSTOM_OPTIONS,
        OperatorSlot.LARGE_CUSTOM_OPTIONS_OFFSET,
        OperatorSlot.LARGE_CUSTOM_OPTIONS_SIZE,
    )
    table.file.spend(len(raw))
    return options.read_custom(kind, bytes(raw))


def _signature(table: Table, subgraphs: list[Table]) -> Signature:
    def positions(slot: int, graph_slot: int) -> dict[str, int]:
        listed = {tensor: position for position, tensor in enumerate(subgraphs[graph].ints(graph_slot))}
        named = {
            each.text(TensorMapSlot.NAME): each.scalar(TensorMapSlot.TENSOR_INDEX, "uint32")
            for each in table.tables(slot)
        }
        # A quantiser that puts a conversion before an output may leave the name on the tensor inside.
        return {name: listed[tensor] for name, tensor in named.items() if tensor in listed}

    graph = table.scalar(SignatureDefSlot.SUBGRAPH_INDEX, "uint32")
    try:
        return Signature(
            graph,
            positions(SignatureDefSlot.INPUTS, SubGraphSlot.INPUTS),
            positions(SignatureDefSlot.OUTPUTS, SubGraphSlot.OUTPUTS),
        )
    except LookupError:
        name = table.text(SignatureDefSlot.SIGNATURE_KEY)
        raise ModelError(f"signature {name!r} names a subgraph that does not exist") from None
