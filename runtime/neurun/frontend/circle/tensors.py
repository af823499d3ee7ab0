"""Reads a subgraph's tensors: their types, constant data and quantisation."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from xxhash import xxh3_128_digest

from neurun import limits
from neurun.errors import ModelError, UnsupportedError
from neurun.frontend.circle import encodings, schema
from neurun.frontend.circle.flat import Table
from neurun.frontend.circle.schema import BlockwiseQuantizationSlot as BlockSlot
from neurun.frontend.circle.schema import BufferSlot, TensorSlot
from neurun.frontend.circle.schema import QuantizationParametersSlot as QuantizationSlot
from neurun.frontend.circle.sparsity import stored_positions
from neurun.frontend.circle.unpacked import WORTH_SPOOLING, Unpacked
from neurun.ir.tensor import F32, I64, Quantization, Tensor


def payload(table: Table, slot: int, offset_slot: int, size_slot: int) -> memoryview:
    """Bytes that lie in a vector or, as they must past 2 GiB, at an offset from the start of the file."""
    offset = table.scalar(offset_slot, "uint64")
    return table.file.span(offset, table.scalar(size_slot, "uint64")) if offset > 1 else table.raw(slot)


class Constants:
    """The model's buffers, and a count of the memory that unpacking them has taken."""

    def __init__(self, buffers: list[Table], weights_only: bool, spool: Unpacked | None) -> None:
        self.buffers = buffers
        self.weights_only = weights_only
        self.unpacked = 0
        self._spool = spool
        # Values, or their offset in the spool. Signatures name the same buffers.
        self._decoded: dict[tuple[int, str, int, bool], np.ndarray | int] = {}
        self._floats: dict[bytes, np.ndarray] = {}

    def raw(self, index: int) -> memoryview:
        if index == 0:
            return memoryview(b"")
        if index >= len(self.buffers):
            raise ModelError(f"it names buffer {index}, and the model has {len(self.buffers)}")
        return payload(self.buffers[index], BufferSlot.DATA, BufferSlot.OFFSET, BufferSlot.SIZE)

    def fill(self, tensor: Tensor, index: int, sparsity: Table | None, at_once: bool) -> None:
        """Unless it is needed `at_once`, a large constant that is widened gets its data from the spool."""
        name = encodings.type_name(tensor)
        spool = self._spool if tensor.storage and tensor.nbytes >= WORTH_SPOOLING and not at_once else None
        key, is_shared = (index, name, tensor.size, bool(spool)), not (sparsity or encodings.is_ggml(name))
        if not is_shared or (found := self._decoded.get(key)) is None:
            values = self._values(tensor, name, self.raw(index), sparsity)
            found = spool.add(values) if spool else values
            if is_shared:
                self._decoded[key] = found
        if isinstance(found, np.ndarray):
            tensor.data = found.reshape(tensor.shape)
            tensor.data.flags.writeable = False
        elif spool:
            spool.offsets[tensor] = found

    def in_float32(self, scales: np.ndarray) -> np.ndarray:
        """One copy for all the signatures."""
        if scales.dtype == F32:
            return scales
        key = scales.dtype.char.encode() + xxh3_128_digest(scales.data)
        if key not in self._floats:
            self._floats[key] = scales.astype(F32)
        return self._floats[key].reshape(scales.shape)

    def _values(self, tensor: Tensor, name: str, raw: memoryview, sparsity: Table | None) -> np.ndarray:
        if sparsity or tensor.storage or tensor.dtype.kind in "bO":
            self.unpacked += tensor.size * (I64.itemsize * 2 if sparsity else tensor.dtype.itemsize)
            limits.check_bytes("unpacking the constants", self.unpacked)
        if encodings.is_ggml(name):
            values, tensor.quantization = encodings.decode_ggml(name, raw, tensor.shape)
        elif sparsity:
            positions = stored_positions(sparsity, tensor.shape)
            values = np.zeros(tensor.size, tensor.dtype)
            values[positions] = encodings.decode(name, raw, len(positions))
        else:
            values = encodings.decode(name, raw, tensor.size)
        return values


class TensorList:
    """Reads each tensor on first use, so one that no operator touches costs and breaks nothing."""

    def __init__(
        self, tables: list[Table], constants: Constants, identifier: bytes, written: set[int]
    ) -> None:
        self.tables = tables
        self.constants = constants
        self.identifier = identifier
        self.written = written  # Inputs and results: any data that the file gives them is stale.
        self.read: dict[int, Tensor] = {}

    def __getitem__(self, index: int) -> Tensor:
        if (tensor := self.read.get(index)) is None:
            if not 0 <= index < len(self.tables):
                raise ModelError(f"tensor {index} is named, and the graph has {len(self.tables)} tensors")
            table = self.tables[index]
            try:
                tensor = self.read[index] = self._declared(table)
                if index not in self.written:
                    self._add_data(tensor, table)
                if tensor.dtype.kind in "iu" and (parameters := table.table(TensorSlot.QUANTIZATION)):
                    tensor.quantization = tensor.quantization or self._quantization(parameters, tensor)
                    if tensor.quantization and self.constants.weights_only:
                        tensor.quantization = replace(tensor.quantization, weights_only=True)
            except ModelError as error:
                where = f"tensor {index} ({table.text(TensorSlot.NAME)!r})"
                raise type(error)(f"{where}: {error.message}", error.hint) from None
        return tensor

    def retype(self, index: int, like: Tensor) -> None:
        """Gives a result that is labelled float32, but has quantisation parameters, an operand's type."""
        tensor, parameters = self[index], self.tables[index].table(TensorSlot.QUANTIZATION)
        if tensor.dtype == F32 and like.quantization and parameters:
            tensor.dtype, tensor.quantization = like.dtype, self._quantization(parameters, tensor)

    def _declared(self, table: Table) -> Tensor:
        code = table.scalar(TensorSlot.TYPE, "int8")
        name = schema.TYPE_NAMES.get(code, f"code {code}")
        if (dtype := encodings.DTYPES.get(name)) is None:
            raise UnsupportedError(f"its type, {name}, is not supported")
        shape, signature = table.ints(TensorSlot.SHAPE), table.ints(TensorSlot.SHAPE_SIGNATURE)
        if shape and min(shape) < 0:
            if min(shape) < -1:
                raise ModelError(f"its shape {list(shape)} has a negative dimension")
            shape, signature = tuple(map(abs, shape)), shape
        # Only its rank counts yet: a stored shape may be stale, and a mapped constant takes no memory.
        limits.check_count("its rank", len(shape), limits.MAX_RANK)
        return Tensor(
            shape,
            dtype,
            table.text(TensorSlot.NAME),
            variable=table.scalar(TensorSlot.IS_VARIABLE, "bool", False),
            signature=signature if -1 in signature and len(signature) == len(shape) else None,
            storage=name if name in encodings.WIDENED else "",
        )

    def _add_data(self, tensor: Tensor, table: Table, at_once: bool = False) -> None:
        if self.identifier == schema.CIRCLE and table.scalar(TensorSlot.COMPRESSION_TYPE, "int8"):
            raise UnsupportedError("its data is compressed", "export the model without weight compression")
        if self.identifier == schema.TFLITE and table.scalar(TensorSlot.EXTERNAL_BUFFER, "uint32"):
            raise UnsupportedError("its data is in another file", "export the model with its weights inside")
        raw = self.constants.raw(index := table.scalar(TensorSlot.BUFFER, "uint32"))
        sparsity = table.table(TensorSlot.SPARSITY)
        if tensor.variable:
            if np.frombuffer(raw, np.uint8).any():
                raise UnsupportedError("it is a variable with initial data", "variables start at zero")
        elif tensor.size == 0:
            limits.check_shape("it", tensor.shape, tensor.dtype.itemsize)
            tensor.data = np.empty(tensor.shape, tensor.dtype)
        elif raw or sparsity:
            self.constants.fill(tensor, index, sparsity, at_once)

    def _quantization(self, parameters: Table, tensor: Tensor) -> Quantization | None:
        tag = parameters.scalar(QuantizationSlot.DETAILS_TYPE, "uint8")
        if tag > schema.CUSTOM_QUANTIZATION_TAG and (details := parameters.table(QuantizationSlot.DETAILS)):
            if tag != schema.BLOCKWISE_TAG[self.identifier]:
                raise UnsupportedError("its quantisation is not per tensor, per channel or per block")
            return self._blockwise(details, tensor)
        scales = parameters.array(QuantizationSlot.SCALE, "float32")
        if not scales.any():  # Old converters give plain integers a scale of 0.
            return None
        zero_points = parameters.array(QuantizationSlot.ZERO_POINT, "int64")
        axis = 0
        if scales.size > 1:
            # Some converters give a bias the axis of its weights.
            axis = parameters.scalar(QuantizationSlot.QUANTIZED_DIMENSION, "int32") if tensor.rank > 1 else 0
            if not 0 <= axis < tensor.rank or tensor.shape[axis] != scales.size:
                raise ModelError(f"it has {scales.size} scales for axis {axis} of {list(tensor.shape)}")
        elif scales[0] < 0:
            raise ModelError(f"its scale, {scales[0]}, is negative")
        return _checked(scales, zero_points, axis=axis)

    def _blockwise(self, details: Table, tensor: Tensor) -> Quantization:
        *leading, size = details.ints(BlockSlot.BLOCK_SHAPE) or [
            details.scalar(BlockSlot.BLOCK_SIZE, "int32")
        ]
        if any(extent != 1 for extent in leading):
            raise UnsupportedError("its quantisation blocks span more than the last axis")
        if size <= 0 or not tensor.shape or tensor.shape[-1] % size:
            raise ModelError(f"blocks of {size} do not divide its shape {list(tensor.shape)}")
        shape = (*tensor.shape[:-1], tensor.shape[-1] // size)

        def per_block(index: int, kinds: str) -> np.ndarray:
            if not 0 <= index < len(self.tables):
                raise ModelError(f"its quantisation names tensor {index}, which does not exist")
            source = self._declared(self.tables[index])
            self._add_data(source, self.tables[index], at_once=True)
            if source.data is None or source.dtype.kind not in kinds or source.size != math.prod(shape):
                raise ModelError(f"{source} does not hold a constant for each of its {list(shape)} blocks")
            return source.data.reshape(shape)

        scales = self.constants.in_float32(per_block(details.scalar(BlockSlot.SCALES, "int32"), "f"))
        zeros = details.scalar(BlockSlot.ZERO_POINTS, "int32")
        return _checked(scales, per_block(zeros, "iu") if zeros >= 0 else np.zeros(1, I64), block=size)


def _checked(scales: np.ndarray, zero_points: np.ndarray, axis: int = 0, block: int = 0) -> Quantization:
    if zero_points.size not in (0, 1, scales.size):
        raise ModelError(f"it has {scales.size} scales and {zero_points.size} zero points")
    if not np.isfinite(scales).all():
        raise ModelError("a scale of its quantisation is not finite")
    if zero_points.size and not -(2**16) < zero_points.min() <= zero_points.max() < 2**16:
        raise ModelError("a zero point of its quantisation is out of range")
    return Quantization.of(scales, zero_points if zero_points.size else 0, axis, block)
