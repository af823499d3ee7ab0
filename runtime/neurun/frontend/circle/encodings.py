"""How each of the file's element types is stored in a buffer."""

from __future__ import annotations

import itertools
import math

import numpy as np

from neurun.errors import ModelError
from neurun.ir.tensor import BOOL, F16, F32, I8, I32, STRING, U8, U16, U32, Quantization, Shape, Tensor

GGML_BLOCK = 32
_GGML = {
    "ggml_q4_0": np.dtype([("scale", F16), ("values", U8, GGML_BLOCK // 2)]),
    "ggml_q8_0": np.dtype([("scale", F16), ("values", I8, GGML_BLOCK)]),
}
_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
_PLAIN = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"

WIDENED = {"int4": I8, "uint4": U8, "int2": I8, "bfloat16": F32, "resource": I32} | dict.fromkeys(_GGML, I8)
"""The types that `Tensor.storage` names, and what they are held as."""

DTYPES: dict[str, np.dtype] = {name: np.dtype(name) for name in _PLAIN.split()} | {"string": STRING} | WIDENED


def type_name(tensor: Tensor) -> str:
    return tensor.storage or ("string" if tensor.dtype == STRING else tensor.dtype.name)


def _take(raw: memoryview, dtype: np.dtype, count: int) -> np.ndarray:
    if len(raw) < count * dtype.itemsize:
        raise ModelError(f"its buffer has {len(raw):,} bytes, and its shape needs {count * dtype.itemsize:,}")
    values = np.frombuffer(raw, dtype, count)
    return values if values.flags.aligned else values.copy()


def decode(name: str, raw: memoryview, count: int) -> np.ndarray:
    """The first `count` elements of a buffer. Plain types are mapped, not copied."""
    dtype = DTYPES[name]
    if bits := _PACKED_BITS.get(name):
        # Each byte becomes a word, with an element at the top of each of its bytes.
        words = _take(raw, U8, -(-count * bits // 8)).astype(f"u{8 // bits}")
        words <<= 8 - bits
        for copies in (1, 2)[: 4 // bits]:
            words |= words << (8 - bits) * copies
        values = words.view(dtype)[:count]
        return np.right_shift(values, 8 - bits, out=values)
    if name == "bfloat16":
        return (_take(raw, U16, count).astype(U32) << 16).view(F32)
    if name == "string":
        return _decode_strings(raw, count)
    return _take(raw, U8, count) != 0 if dtype == BOOL else _take(raw, dtype, count)


def _decode_strings(raw: memoryview, count: int) -> np.ndarray:
    """A count, then the offset of each string and of the end, then the text."""
    stored, *offsets = _take(raw, I32, count + 2).tolist()
    if stored != count or offsets != sorted(offsets) or offsets[0] < 0 or offsets[-1] > len(raw):
        raise ModelError(f"its buffer does not hold {count} strings")
    return np.array([bytes(raw[start:end]) for start, end in itertools.pairwise(offsets)], STRING)


def is_ggml(name: str) -> bool:
    return name in _GGML


def decode_ggml(name: str, raw: memoryview, shape: Shape) -> tuple[np.ndarray, Quantization]:
    if not shape or shape[-1] % GGML_BLOCK:
        raise ModelError(f"the last dimension of {name} weights must be a multiple of {GGML_BLOCK}")
    blocks = _take(raw, _GGML[name], math.prod(shape) // GGML_BLOCK)
    values = blocks["values"]
    if name == "ggml_q4_0":
        values = np.concatenate([values & 15, values >> 4], axis=1).view(I8) - 8
    scales = blocks["scale"].reshape(*shape[:-1], shape[-1] // GGML_BLOCK)
    return np.ascontiguousarray(values), Quantization.of(scales, block=GGML_BLOCK)


def encode(tensor: Tensor) -> np.ndarray:
    """The bytes of a constant, in the type that its `storage` names."""
    name, values = type_name(tensor), tensor.value.reshape(-1)
    if bits := _PACKED_BITS.get(name):
        groups = np.pad(values.view(U8) & (2**bits - 1), (0, -values.size % (8 // bits)))
        return np.bitwise_or.reduce(groups.reshape(-1, 8 // bits) << np.arange(0, 8, bits, dtype=U8), axis=1)
    if name == "bfloat16":
        return (values.view(U32) >> 16).astype(U16).view(U8)
    if name == "string":
        offsets = itertools.accumulate(map(len, values), initial=4 * (values.size + 2))
        return np.frombuffer(np.array([values.size, *offsets], I32).tobytes() + b"".join(values), U8)
    if name in _GGML and tensor.quantization:
        blocks = np.empty(values.size // GGML_BLOCK, _GGML[name])
        rows = values.reshape(-1, GGML_BLOCK)
        if name == "ggml_q4_0":
            low, high = np.split((rows + 8).view(U8), 2, axis=1)
            rows = low | high << 4
        blocks["scale"], blocks["values"] = tensor.quantization.scales.reshape(-1), rows
        return blocks.view(U8)
    return values.view(U8)
