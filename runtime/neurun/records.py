"""What a session tells its caller."""

from typing import Any, NamedTuple

import numpy as np

from neurun.ir.tensor import Quantization, Shape, Tensor

Range = tuple[Any, Any]
"""The least and the greatest valid value: integers, or arrays that broadcast to the tensor."""


class TensorInfo(NamedTuple):
    name: str
    shape: Shape
    dtype: np.dtype
    quantization: Quantization | None
    signature: Shape  # The declared shape, with -1 for each unknown dimension.

    @staticmethod
    def of(tensor: Tensor) -> "TensorInfo":
        declared = tensor.signature or tensor.shape
        return TensorInfo(tensor.name, tensor.shape, tensor.dtype, tensor.quantization, declared)


class Placed(NamedTuple):
    index: int  # type: ignore[assignment]  # Hides tuple.index.
    op: str
    backend: str
    reason: str
    ran: bool  # False if no backend has to run it: it is folded, unused or control flow.
    origin: str  # Where it stands in the file, unless that is at `index` in the entry graph.


class KernelInfo(NamedTuple):
    name: str  # What it does, such as "winograd 4x4" or "Permute".
    operators: tuple[int, ...]  # `Node.index` of each operator that it computes a part of.
    flops: int


class SegmentInfo(NamedTuple):
    backend: str
    operators: tuple[int, ...]
    kernels: list[KernelInfo]


class Transfer(NamedTuple):
    tensor: str
    nbytes: int
    source: str  # A backend, or "host".
    target: str


class KernelTiming(NamedTuple):
    name: str
    backend: str
    operators: tuple[int, ...]
    flops: int
    start_ns: int
    end_ns: int
    nbytes: int = 0  # That a transfer copied.


class Intermediate(NamedTuple):
    operator: int
    position: int  # Among the operator's outputs.
    name: str
    quantization: Quantization | None
    value: np.ndarray


class BackendInfo(NamedTuple):
    name: str
    aliases: tuple[str, ...]
    device: str | None  # None if the backend cannot run here...
    problem: str | None  # ...and then this says why.
