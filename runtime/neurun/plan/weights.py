"""Packed weights: one copy of each content in each packing, whatever plans, sessions and processes use it.

A compile appends the constants that no pack of its model holds yet to a new pack, in the order of their use.
A pack is an entry of the cache, or else a temporary file. Plans refer to packs, and a process maps each once.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

import numpy as np
from xxhash import xxh3_128_hexdigest

from neurun.ir.tensor import Shape
from neurun.plan.cache import PACK, Cache, EntryWriter, read_value
from neurun.plan.spool import Mapped
from neurun.system import drop_pages

_OPEN_PACKS: WeakValueDictionary[tuple[str, str], Mapped] = WeakValueDictionary()  # By folder and name.
CURRENT_STORE: ContextVar[WeightStore | None] = ContextVar("weight store", default=None)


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


def serves_any_shape() -> bool:
    """Whether to pack weights in one way for all shapes, rather than in the best way for this one."""
    return (store := CURRENT_STORE.get()) is not None and store.any_shape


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
        self._token = CURRENT_STORE.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        CURRENT_STORE.reset(self._token)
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
        index, self.unsaved = {"offsets": offsets, "facts": self.unsaved}, {}
        # Writers of equal packs choose one name, so only one pack stays.
        name = self._prefix + xxh3_128_hexdigest(writer.digest.digest() + ascii(offsets).encode()) + PACK
        # Pickled apart, since an index with arrays that lay in its pack would keep the pack alive for ever.
        self._hold(name, self.cache.finish(writer, name, pickle.dumps(index)))
        self.known.update({key: (name, offset) for key, offset in offsets.items()})
        return self.packs[name]

    def are_cached(self, names: Iterable[str]) -> bool:
        return all(_OPEN_PACKS[self.cache.folder, name].stamp for name in names)

    def attach(self, detached: Detached) -> Any:
        """None if a pack is gone or damaged."""
        if any(name not in self.packs and self._open(name) is None for name in detached.packs):
            return None
        unpickler = _Unpickler(io.BytesIO(detached.pickled), buffers=detached.buffers)
        unpickler.packs = self.packs
        return unpickler.load()


def in_pack(name: str, offset: int, shape: Shape, dtype: np.dtype, *, packs: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, packs[name], offset)


class _Unpickler(pickle.Unpickler):
    packs: dict[str, np.ndarray]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(in_pack, packs=self.packs) if found is in_pack else found
