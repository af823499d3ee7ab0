"""How a compile finds its constants in the packs, or adds them. A warm start does not import this."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
from xxhash import xxh3_128_digest

from neurun.compiling import checkpoint
from neurun.ir.tensor import ABSENT, Quantization, Shape, Tensor
from neurun.ir.view import View
from neurun.plan.cache import Cache, EntryWriter
from neurun.plan.compiled import Plan
from neurun.plan.spool import CHUNK
from neurun.plan.weights import CURRENT_STORE, Detached, PackedWeights, WeightStore, in_pack

ALIGNMENT = 64
MIN_PACK_BYTES = 256 << 10  # Less is not worth a file, and stays in its plan.
MIN_SHARED_BYTES = 4 << 10  # A smaller constant is repeated rather than fetched from afar.

T = TypeVar("T")


class Derived(Tensor):
    """A constant that is known by its recipe, and computed only if no pack holds what is made of it."""

    def __init__(
        self, shape: Shape, dtype: np.dtype, recipe: bytes, make: Callable[[], Iterable[np.ndarray]]
    ) -> None:
        """`make` gives the elements in order, in any number of parts."""
        super().__init__(
            shape, dtype, data=NotImplemented
        )  # It is constant, but only `value` has the elements.
        self.recipe, self.make = recipe, make

    @cached_property
    def value(self) -> np.ndarray:
        return self.computed()

    def computed(self) -> np.ndarray:
        """Afresh, and not kept."""
        first, *rest = (part.reshape(-1) for part in self.make())
        return (np.concatenate([first, *rest]) if rest else first).reshape(self.shape)


def fingerprint(*parts: object) -> bytes:
    """Of constants, views of them, arrays, and values whose `ascii` tells them apart."""
    return xxh3_128_digest(ascii([_identity(part) for part in parts]).encode())


def _identity(part: object) -> object:
    if isinstance(part, View):
        return _identity(part.tensor), part.offset, [axis for axis in part.axes if axis[0] != 1]
    if isinstance(part, Derived):
        return part.recipe
    if not isinstance(array := part.value if isinstance(part, Tensor) else part, np.ndarray):
        return part
    store = CURRENT_STORE.get()
    # What lies in the model's file is known by its place there, without being read.
    return array.dtype.str, (store and _place_in(store.files, array)) or xxh3_128_digest(_bytes(array).data)


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _place_in(buffers: dict[Any, np.ndarray], array: np.ndarray) -> tuple[Any, int, int] | None:
    """The buffer's key, and the array's offset and size."""
    if array.nbytes >= MIN_SHARED_BYTES and array.flags.c_contiguous:
        address = array.ctypes.data
        for key, buffer in buffers.items():
            if 0 <= (offset := address - buffer.ctypes.data) <= buffer.size - array.nbytes:
                return key, offset, array.nbytes
    return None


def remembered(key: bytes, find: Callable[[], T]) -> T:
    """A small fact about weights, which is kept with their pack so that other shapes need not find it."""
    if (store := CURRENT_STORE.get()) is None:
        return find()
    if key not in store.known:
        store.known[key] = store.unsaved[key] = find()
    return store.known[key]


class Packer:
    """Lays one segment's constants out, and lets go of each as soon as it is written."""

    def __init__(self, alignment: int = ALIGNMENT) -> None:
        self._store = CURRENT_STORE.get() or WeightStore(Cache(None))
        self._alignment = alignment
        self._writer = EntryWriter(self._store.cache.folder)
        self._written: dict[bytes, int] = {}
        self._blocks: dict[str | None, int] = {None: 0}  # None is the new pack.
        self._spans = [[0, 0, 0, 0]]
        self.offsets: dict[Tensor, int] = {}  # In the blob.
        self.size = 0

    def __enter__(self) -> Self:
        self._store.drop_files()  # Lowering may have read every weight.
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.close()

    def add(self, tensor: Tensor) -> int:
        if tensor not in self.offsets:
            size = tensor.nbytes + -tensor.nbytes % self._alignment
            name, place = self._find(tensor, size)
            block, last = self._blocks.setdefault(name, len(self._blocks)), self._spans[-1]
            if (block, place) == (last[1], last[2] + last[3]):
                last[3] += size
            else:
                self._spans.append([self.size, block, place, size])
            self.offsets[tensor] = self.size
            self.size += size
            if isinstance(tensor, Derived):
                del tensor.make
        return self.offsets[tensor]

    def _find(self, tensor: Tensor, size: int) -> tuple[str | None, int]:
        store, writer, key = self._store, self._writer, fingerprint(tensor, size)
        if key in store.known:
            return store.known[key]
        place = None if isinstance(tensor, Derived) else _place_in(store.packs, tensor.value)
        if place and place[1] % self._alignment == 0:
            return place[:2]
        if key in self._written and size >= MIN_SHARED_BYTES:
            return None, self._written[key]
        start = self._written[key] = writer.size
        for part in map(_bytes, tensor.make() if isinstance(tensor, Derived) else [tensor.value]):
            for at in range(0, part.size, CHUNK):
                checkpoint()
                before = writer.size
                writer.write(part[at : at + CHUNK])
                if before // CHUNK != writer.size // CHUNK:
                    store.drop_files()
        assert writer.size - start == tensor.nbytes
        writer.write(bytes(size - tensor.nbytes))
        return None, start

    def finish(self, streamed: int | None = None) -> PackedWeights:
        if self._writer.size < MIN_PACK_BYTES:
            own = np.frombuffer(self._writer.copied().view(), np.uint8)
        else:
            own = self._store.add(self._writer, self._written)
        blocks = [own if name is None else self._store.packs[name] for name in self._blocks]
        return PackedWeights(
            blocks, np.array(self._spans, np.int64), self.size if streamed is None else streamed
        )


def detach(store: WeightStore, value: object) -> Detached:
    """Also packs the constants that the value holds as they are, for NumPy to read."""
    pickler = _Pickler(store.packs)
    detached = pickler.detached(value)
    loose = [each for each in pickler.constants if not _place_in(store.packs, each)]
    if sum(each.nbytes for each in loose) < MIN_PACK_BYTES:
        return detached
    with Packer() as packer:
        offsets = [packer.add(Tensor.constant(each)) for each in loose]
        weights = packer.finish()
    moved = {}
    for array, offset in zip(loose, offsets, strict=True):
        start, block, place, _ = weights.spans[np.searchsorted(weights.spans[1:, 0], offset, "right")]
        moved[id(array)] = np.ndarray(array.shape, array.dtype, weights.blocks[block], place + offset - start)
    return _Pickler(store.packs, moved).detached(value)


def _absent() -> object:
    return ABSENT


class _Pickler(pickle.Pickler):
    def __init__(self, packs: dict[str, np.ndarray], moved: dict[int, np.ndarray] | None = None) -> None:
        self._stream, self._buffers, self._used = io.BytesIO(), list[pickle.PickleBuffer](), set[str]()
        super().__init__(self._stream, protocol=5, buffer_callback=self._buffers.append)
        self._packs, self._moved = packs, moved or {}
        self.constants: list[np.ndarray] = []

    def detached(self, value: object) -> Detached:
        self.dump(value)
        return Detached(sorted(self._used), self._stream.getvalue(), self._buffers)

    def reducer_override(self, value: object) -> Any:
        match value:
            case np.dtype() if value.isbuiltin == 1:
                return np.dtype, (value.str,)  # NumPy's own object, which its fast paths know.
            case np.ndarray() if place := _place_in(self._packs, self._moved.get(id(value), value)):
                self._used.add(place[0])
                return in_pack, (*place[:2], value.shape, value.dtype)
            case Tensor():
                self._note([value.data])
            case Quantization():
                self._note([value.scales, value.zero_points])
            case Plan():
                self._note(value.slots)
        return (_absent, ()) if value is ABSENT else NotImplemented

    def _note(self, arrays: Iterable[np.ndarray | None]) -> None:
        self.constants += [
            each
            for each in arrays
            if each is not None and each.nbytes >= MIN_SHARED_BYTES and not each.dtype.hasobject
        ]
