"""Packed weights: one copy of each content in each packing, whatever plans, sessions and processes use it.

A compile appends the constants that no pack of its model holds yet to a new pack, in the order of their use.
A pack is an entry of the cache, or else a temporary file. Plans refer to packs, and a process maps each once.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, NamedTuple, Self, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from xxhash import xxh3_128_digest

from neurun.compiling import check_cancelled
from neurun.ir.tensor import ABSENT, Quantization, Shape, Tensor
from neurun.ir.view import View
from neurun.plan.cache import PACK, Cache, EntryWriter, read_value
from neurun.plan.compiled import Plan
from neurun.plan.spool import CHUNK, Mapped
from neurun.system import drop_pages

ALIGNMENT = 64
MIN_PACK_BYTES = 256 << 10  # Less is not worth a file, and stays in its plan.
MIN_SHARED_BYTES = 4 << 10  # A smaller constant is repeated rather than fetched from afar.

T = TypeVar("T")

_OPEN_PACKS: WeakValueDictionary[tuple[str, str], Mapped] = WeakValueDictionary()  # By folder and name.
_STORE: ContextVar[WeightStore | None] = ContextVar("weight store", default=None)


class PackedWeights(NamedTuple):
    """A segment's constants. Its tables address them as one blob, whose stretches lie in several blocks."""

    blocks: list[np.ndarray]
    spans: np.ndarray  # A row for each stretch: its start in the blob, its block, its start there, its size.
    streamed: int  # Every run reads this much of the blob. Tables and seldom used weights follow.

    @property
    def nbytes(self) -> int:
        return int(self.spans[:, 3].sum())

    def addresses(self, offsets: np.ndarray) -> np.ndarray:
        """Where these places in the blob lie in this process."""
        starts, blocks, places, _ = self.spans.T
        moves = np.array([block.ctypes.data for block in self.blocks], np.int64)[blocks] + places - starts
        return offsets + moves[np.searchsorted(starts[1:], offsets, "right")]

    def parts(self, end: int | None = None) -> list[np.ndarray]:
        """Joined, they are the blob, or its first bytes."""
        end = self.nbytes if end is None else end
        return [
            self.blocks[block][place : place + min(size, end - start)]
            for start, block, place, size in self.spans.tolist()
            if start < end and size
        ]

    def blob(self) -> np.ndarray:
        parts = self.parts()
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])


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
    store = _STORE.get()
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


def serves_any_shape() -> bool:
    """Whether to pack weights in one way for all shapes, rather than in the best way for this one."""
    return (store := _STORE.get()) is not None and store.any_shape


def remembered(key: bytes, find: Callable[[], T]) -> T:
    """A small fact about weights, which is kept with their pack so that other shapes need not find it."""
    if (store := _STORE.get()) is None:
        return find()
    if key not in store.known:
        store.known[key] = store.unsaved[key] = find()
    return store.known[key]


class Detached(NamedTuple):
    """A pickled value that refers to packs for its large constants."""

    packs: list[str]
    pickled: bytes
    buffers: list[Any]


class WeightStore:
    """One model's packs, for the length of one load or compile. Inside `with`, packers use it."""

    def __init__(
        self,
        cache: Cache,
        model: object = None,
        files: Sequence[tuple[bytes, Any]] = (),
        any_shape: bool = False,
    ) -> None:
        """`files` has the digest and the contents of each of the model's files."""
        self.any_shape = any_shape
        self.cache, self._model, self._contents = cache, model, [contents for _, contents in files]
        self.files = {digest: np.frombuffer(contents, np.uint8) for digest, contents in files}
        self.packs: dict[str, np.ndarray] = {}
        self.unsaved: dict[bytes, Any] = {}

    def __enter__(self) -> Self:
        self._token = _STORE.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _STORE.reset(self._token)
        self.drop_files()

    def drop_files(self) -> None:
        for contents in self._contents:
            drop_pages(contents)

    @cached_property
    def _prefix(self) -> str:
        return self.cache.name(self._model)

    @cached_property
    def known(self) -> dict[bytes, Any]:
        """By fingerprint: a fact, or the pack and the offset of a constant."""
        folder, known = self.cache.folder, dict[bytes, Any]()
        names = {name for place, name in _OPEN_PACKS.copy() if place == folder} | set(self.cache.names())
        for name in sorted(names):
            if name.startswith(self._prefix) and (pack := self._open(name)) is not None:
                pack.index = pack.index or pickle.loads(read_value(pack))
                known |= pack.index["facts"] | {key: (name, at) for key, at in pack.index["offsets"].items()}
        return known

    def _open(self, name: str) -> Mapped | None:
        pack = _OPEN_PACKS.get((self.cache.folder, name))
        if pack is None or pack.stamp:
            pack = self.cache.open(name, pack)
        return None if pack is None else self._hold(name, pack)

    def _hold(self, name: str, pack: Mapped) -> Mapped:
        _OPEN_PACKS[self.cache.folder, name] = pack
        self.packs[name] = np.frombuffer(pack.view(), np.uint8)
        return pack

    def add(self, writer: EntryWriter, offsets: dict[bytes, int]) -> np.ndarray:
        """Finishes a new pack, and gives its bytes."""
        if writer.size < MIN_PACK_BYTES:
            return np.frombuffer(writer.copied().view(), np.uint8)
        index, self.unsaved = {"offsets": offsets, "facts": self.unsaved}, {}
        # Writers of equal packs choose one name, so only one pack stays.
        name = self._prefix + fingerprint(writer.digest.digest(), offsets).hex() + PACK
        # Pickled apart, since an index with arrays that lay in its pack would keep the pack alive for ever.
        self._hold(name, self.cache.finish(writer, name, pickle.dumps(index)))
        self.known.update({key: (name, offset) for key, offset in offsets.items()})
        return self.packs[name]

    def are_cached(self, names: Iterable[str]) -> bool:
        return all(_OPEN_PACKS[self.cache.folder, name].stamp for name in names)

    def detach(self, value: object) -> Detached:
        """Also packs the constants that the value holds as they are, for NumPy to read."""
        pickler = _Pickler(self.packs)
        detached = pickler.detached(value)
        loose = [each for each in pickler.constants if not _place_in(self.packs, each)]
        if sum(each.nbytes for each in loose) < MIN_PACK_BYTES:
            return detached
        with Packer() as packer:
            offsets = [packer.add(Tensor.constant(each)) for each in loose]
            weights = packer.finish()
        moved = {}
        for array, offset in zip(loose, offsets, strict=True):
            start, block, place, _ = weights.spans[np.searchsorted(weights.spans[1:, 0], offset, "right")]
            moved[id(array)] = np.ndarray(
                array.shape, array.dtype, weights.blocks[block], place + offset - start
            )
        return _Pickler(self.packs, moved).detached(value)

    def attach(self, detached: Detached) -> Any:
        """None if a pack is gone or damaged."""
        if any(name not in self.packs and self._open(name) is None for name in detached.packs):
            return None
        unpickler = _Unpickler(io.BytesIO(detached.pickled), buffers=detached.buffers)
        unpickler.packs = self.packs
        return unpickler.load()


class Packer:
    """Lays one segment's constants out, and lets go of each as soon as it is written."""

    def __init__(self, alignment: int = ALIGNMENT) -> None:
        self._store = _STORE.get() or WeightStore(Cache(None))
        self._alignment = alignment
        self._writer = EntryWriter(self._store.cache.folder)
        self._written: dict[bytes, int] = {}
        self._blocks: dict[str | None, int] = {None: 0}  # None is the new pack.
        self._spans = [[0, 0, 0, 0]]
        self.offsets: dict[Tensor, int] = {}  # In the blob.
        self.size = 0

    def __enter__(self) -> Self:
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
                check_cancelled()
                before = writer.size
                writer.write(part[at : at + CHUNK])
                if before // CHUNK != writer.size // CHUNK:
                    store.drop_files()
        assert writer.size - start == tensor.nbytes
        writer.write(bytes(size - tensor.nbytes))
        return None, start

    def finish(self, streamed: int | None = None) -> PackedWeights:
        own = self._store.add(self._writer, self._written)
        blocks = [own if name is None else self._store.packs[name] for name in self._blocks]
        return PackedWeights(
            blocks, np.array(self._spans, np.int64), self.size if streamed is None else streamed
        )


def _absent() -> object:
    return ABSENT


def _in_pack(name: str, offset: int, shape: Shape, dtype: np.dtype, *, packs: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, packs[name], offset)


class _Unpickler(pickle.Unpickler):
    packs: dict[str, np.ndarray]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(_in_pack, packs=self.packs) if found is _in_pack else found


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
                return _in_pack, (*place[:2], value.shape, value.dtype)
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
