"""Turns a `Model` into the bytes of a circle or tflite file."""

from __future__ import annotations

from typing import Any

import numpy as np

from neurun.frontend.circle import encodings, options, schema
from neurun.frontend.circle.flat import Fields, build_table
from neurun.frontend.circle.schema import BlockwiseQuantizationSlot as BlockSlot
from neurun.frontend.circle.schema import (
    BufferSlot,
    MetadataSlot,
    ModelSlot,
    OperatorCodeSlot,
    OperatorSlot,
    SignatureDefSlot,
    SubGraphSlot,
    TensorMapSlot,
    TensorSlot,
)
from neurun.frontend.circle.schema import QuantizationParametersSlot as QuantizationSlot
from neurun.ir.graph import Graph, Model, Node
from neurun.ir.tensor import ABSENT, F16, F32, I32, I64, U8, Quantization, Tensor
from neurun.ops.base.operator import CUSTOM_CODE, Operator

MAX_INLINE_BYTES = 2**31 - 2**26
"""A FlatBuffer ends at 2 GiB. With more constants than this, they follow it and are named by offset."""

_ALIGNMENT = 64


def write_model(model: Model, identifier: bytes = schema.CIRCLE) -> bytes:
    """With the identifier b"TFL3", LiteRT can open the result. Sparse constants are written dense."""
    writer = _Writer(identifier)
    subgraphs = [writer.subgraph(graph) for graph in model.graphs]
    root = {
        ModelSlot.VERSION: np.uint32(3 if identifier == schema.TFLITE else 0),
        ModelSlot.OPERATOR_CODES: [_operator_code(kind) for kind in writer.codes],
        ModelSlot.SUBGRAPHS: subgraphs,
        ModelSlot.DESCRIPTION: "neurun",
        ModelSlot.SIGNATURE_DEFS: [
            {
                SignatureDefSlot.INPUTS: _names(each.inputs, subgraphs[each.graph][SubGraphSlot.INPUTS]),
                SignatureDefSlot.OUTPUTS: _names(each.outputs, subgraphs[each.graph][SubGraphSlot.OUTPUTS]),
                SignatureDefSlot.SIGNATURE_KEY: key,
                SignatureDefSlot.SUBGRAPH_INDEX: np.uint32(each.graph),
            }
            for key, each in model.signatures.items()
        ],
    }

    if writer.weights_only:
        marker = np.uint32(writer.buffer(Tensor.constant(np.ones(1, U8))))
        root[ModelSlot.METADATA] = [{MetadataSlot.NAME: schema.WEIGHTS_ONLY, MetadataSlot.BUFFER: marker}]

    def finish(buffers: list[Fields], room: int = 0) -> bytes:
        import flatbuffers

        builder = flatbuffers.Builder(room + 2**16)
        builder.Finish(build_table(builder, root | {ModelSlot.BUFFERS: [{}, *buffers]}), identifier)
        return bytes(builder.Output())

    total = sum(data.size + _ALIGNMENT for data in writer.buffers)
    if total <= MAX_INLINE_BYTES:
        return finish([{BufferSlot.DATA: data} for data in writer.buffers], total)

    def followed_by_data(end: int) -> list[Any]:
        parts: list[Any] = []
        buffers: list[Fields] = []
        for data in writer.buffers:
            parts += [bytes(-end % _ALIGNMENT), data]
            end += len(parts[-2]) + data.size
            buffers.append(
                {BufferSlot.OFFSET: np.uint64(end - data.size), BufferSlot.SIZE: np.uint64(data.size)}
            )
        return [finish(buffers), *parts]

    # The offsets depend on the FlatBuffer's length, which does not depend on them.
    return b"".join(followed_by_data(len(followed_by_data(0)[0])))


def _names(positions: dict[str, int], tensors: np.ndarray) -> list[Fields]:
    return [
        {TensorMapSlot.NAME: name, TensorMapSlot.TENSOR_INDEX: np.uint32(tensors[position])}
        for name, position in positions.items()
    ]


def _operator_code(kind: type[Operator]) -> Fields:
    return {
        OperatorCodeSlot.DEPRECATED_BUILTIN_CODE: np.int8(min(kind.code, 127)),
        OperatorCodeSlot.CUSTOM_CODE: kind.name if kind.code == CUSTOM_CODE else None,
        OperatorCodeSlot.VERSION: np.int32(getattr(kind, "version", 1)),
        OperatorCodeSlot.BUILTIN_CODE: np.int32(kind.code),
    }


class _Writer:
    def __init__(self, identifier: bytes) -> None:
        self.identifier = identifier
        self.type_codes = {
            name: code for code, name in schema.TYPE_NAMES.items() if code >= 0 or identifier == schema.CIRCLE
        }
        self.codes: dict[type[Operator], int] = {}
        self.weights_only = False
        self.buffers: list[np.ndarray] = []
        self.buffer_of: dict[tuple, int] = {}
        self.written: list[Tensor] = []  # Kept, so that no other constant gets the address of one.
        self.halves: dict[Quantization, np.ndarray] = {}
        self.tensors: list[Fields] = []  # Of the subgraph being written, as is `index_of`.
        self.index_of: dict[Tensor, int] = {}

    def subgraph(self, graph: Graph) -> Fields:
        self.tensors, self.index_of = [], {}
        return {
            SubGraphSlot.TENSORS: self.tensors,
            SubGraphSlot.INPUTS: self.indices(graph.inputs),
            SubGraphSlot.OPERATORS: [self.operator(node) for node in graph.nodes],
            SubGraphSlot.OUTPUTS: self.indices(graph.outputs),
            SubGraphSlot.NAME: graph.name,
        }

    def operator(self, node: Node) -> Fields:
        op = node.op
        inputs = node.inputs[: op.state[0]] if hasattr(op, "private_state") else node.inputs
        fields: dict[int, Any] = {
            OperatorSlot.OPCODE_INDEX: np.uint32(self.codes.setdefault(type(op), len(self.codes))),
            OperatorSlot.INPUTS: self.indices(inputs),
            OperatorSlot.OUTPUTS: self.indices(node.outputs),
        }
        if intermediates := getattr(op, "intermediates", ()):
            fields[OperatorSlot.INTERMEDIATES] = self.indices(list(intermediates))
        if op.code == CUSTOM_CODE:
            fields[OperatorSlot.CUSTOM_OPTIONS] = np.frombuffer(options.custom_bytes(op), U8)
        elif op.tag2:
            fields[OperatorSlot.BUILTIN_OPTIONS2_TYPE] = np.uint8(op.tag2)
            fields[OperatorSlot.BUILTIN_OPTIONS2] = options.builtin_fields(op)
        elif op.tag:
            fields[OperatorSlot.BUILTIN_OPTIONS_TYPE] = np.uint8(op.tag)
            fields[OperatorSlot.BUILTIN_OPTIONS] = options.builtin_fields(op)
        return fields

    def indices(self, tensors: list[Tensor]) -> np.ndarray:
        return np.array([-1 if tensor is ABSENT else self.index(tensor) for tensor in tensors], I32)

    def index(self, tensor: Tensor) -> int:
        if tensor not in self.index_of:
            name = encodings.type_name(tensor)
            quantization = None if encodings.is_ggml(name) else tensor.quantization
            fields = {
                TensorSlot.SHAPE: np.array(tensor.shape, I32),
                TensorSlot.TYPE: np.int8(self.type_codes[name]),
                TensorSlot.BUFFER: np.uint32(self.buffer(tensor)),
                TensorSlot.NAME: tensor.name,
                TensorSlot.QUANTIZATION: quantization and self.quantization(quantization, tensor.name),
                TensorSlot.IS_VARIABLE: np.bool_(tensor.variable),
                TensorSlot.SHAPE_SIGNATURE: np.array(tensor.signature, I32) if tensor.signature else None,
                TensorSlot.HAS_RANK: np.True_,
            }
            self.index_of[tensor] = len(self.tensors)
            self.tensors.append(fields)
        return self.index_of[tensor]

    def buffer(self, tensor: Tensor) -> int:
        """Tensors that share memory share a buffer."""
        if tensor.data is None or not tensor.size:
            return 0
        name = encodings.type_name(tensor)
        scales = tensor.quantization if encodings.is_ggml(name) else None  # Stored among the values.
        key = (tensor.data.ctypes.data, tensor.size, name, scales)
        if key not in self.buffer_of:
            self.buffers.append(encodings.encode(tensor))
            self.written.append(tensor)
            self.buffer_of[key] = len(self.buffers)
        return self.buffer_of[key]

    def quantization(self, quantization: Quantization, name: str) -> Fields:
        scales, zero_points = quantization.scales, quantization.zero_points
        self.weights_only |= quantization.weights_only
        if not quantization.block:
            return {
                QuantizationSlot.SCALE: scales.astype(F32),
                QuantizationSlot.ZERO_POINT: zero_points.astype(I64),
                QuantizationSlot.QUANTIZED_DIMENSION: np.int32(quantization.axis),
            }
        with np.errstate(over="ignore"):
            # LiteRT's kernels take only these.
            halves = self.halves.setdefault(quantization, scales.astype(F16))
        stored = Tensor.constant(halves if (halves == scales).all() else scales, f"{name}_scales")
        zeros = Tensor.constant(zero_points.astype(I32), f"{name}_zeros") if zero_points.any() else None
        return {
            QuantizationSlot.DETAILS_TYPE: np.uint8(schema.BLOCKWISE_TAG[self.identifier]),
            QuantizationSlot.DETAILS: {
                BlockSlot.SCALES: np.int32(self.index(stored)),
                BlockSlot.ZERO_POINTS: np.int32(self.index(zeros) if zeros else -1),
                BlockSlot.BLOCK_SIZE: np.int32(quantization.block),
            },
        }
