"""Takes a caller's arrays as they come, and refuses those that would change meaning on the way in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, TypeVar

import numpy as np

from neurun.errors import InputError
from neurun.ir.tensor import STRING, Shape
from neurun.records import TensorInfo

Item = TypeVar("Item")

_FEW_ARRAYS = 16  # Asking about every pair of so many is quicker than sorting them by address.
_OVERLAP_WORK = 1 << 20  # Bounds NumPy's search for an element that two views share.


def convert_input(value: Any, info: TensorInfo) -> np.ndarray:
    """The value as an array of the input's type; the same object if it is one already."""
    if type(value) is np.ndarray and value.dtype == info.dtype != STRING:
        return value
    what = f"input {info.name!r}"
    if value is None:
        raise InputError(f"{what} is missing")
    try:
        array = np.asarray(value, STRING if info.dtype == STRING else None)
    except ValueError as error:
        raise InputError(f"{what} is not an array: {error}") from None
    if info.dtype == STRING:
        return _as_strings(array, what)
    if array.dtype == info.dtype:
        return array
    found, wanted = array.dtype.kind, info.dtype.kind
    if array.size and found not in {"c": "biufc", "f": "biuf"}.get(wanted, "biu"):
        quantized = found == "f" and info.quantization is not None
        raise InputError(
            f"{what} takes {info.dtype}, not {array.dtype.name}",
            "to have floats quantised for it, pass --force_float (force_float=True)" if quantized else "",
        )
    with np.errstate(all="ignore"):
        converted = array.astype(info.dtype)
    if wanted in "biu" and not np.array_equal(converted, array):
        raise InputError(f"{what} takes {info.dtype}, but has values from {array.min()} to {array.max()}")
    return converted


def _as_strings(array: np.ndarray, what: str) -> np.ndarray:
    if not all(isinstance(item, str | bytes) for item in array.flat):
        raise InputError(f"{what} takes strings")
    strings = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
    return np.array(strings, STRING).reshape(array.shape)


def in_order(
    given: Sequence[Item] | Mapping[Any, Item], inputs: Sequence[TensorInfo], positions: Mapping[str, int]
) -> list[Item | None]:
    """One entry for each input, from a list, or from a dict by name or position."""
    if type(given) is list and len(given) == len(inputs):
        return given
    if isinstance(given, (dict, Mapping)):
        ordered: list[Item | None] = [None] * len(inputs)
        for key, item in given.items():
            position = positions.get(key, key)
            if position not in range(len(inputs)):
                raise InputError(f"the model has no input {key!r}", _listing(inputs))
            ordered[position] = item
        return ordered
    if not isinstance(given, list | tuple):
        raise InputError(f"the inputs must be a list or a dict, not {type(given).__name__}", _listing(inputs))
    if len(given) != len(inputs):
        raise InputError(f"the model takes {len(inputs)} inputs, not {len(given)}", _listing(inputs))
    return list(given)


def _listing(inputs: Sequence[TensorInfo]) -> str:
    return "its inputs are " + (", ".join(f"{at}: {each.name!r}" for at, each in enumerate(inputs)) or "none")


def checked_shape(shape: Any, info: TensorInfo) -> Shape:
    if not isinstance(shape, list | tuple | np.ndarray) or not all(
        isinstance(extent, int | np.integer) and extent >= 0 for extent in shape
    ):
        raise InputError(f"{shape!r} is no shape for input {info.name!r}", "give whole numbers from 0 up")
    return tuple(map(int, shape))


def is_declared(shape: Shape, info: TensorInfo) -> bool:
    """Whether the model allows this shape in so many words."""
    return shape == info.shape or (
        len(shape) == len(info.signature)
        and all(declared in (-1, extent) for extent, declared in zip(shape, info.signature, strict=True))
    )


def unknown_axes(shape: Shape, info: TensorInfo) -> list[int]:
    """Those that the model leaves open. A size of 1, and the stored one, are compiled for as they are."""
    sizes = enumerate(zip(shape, info.shape, info.signature, strict=False))
    return [axis for axis, (size, stored, declared) in sizes if declared == -1 and size not in (1, stored)]


def shape_error(shapes: Sequence[Shape], inputs: Sequence[TensorInfo], cause: str) -> InputError:
    changed = [(shape, info) for shape, info in zip(shapes, inputs, strict=True) if shape != info.shape]
    given = ", ".join(f"{list(shape)} for input {info.name!r}" for shape, info in changed)
    hint = "it declares " + ", ".join(str(list(info.signature)) for _, info in changed)
    if any(
        len(shape) == len(info.shape) == 4 and shape[1] == info.shape[3] != shape[3]
        for shape, info in changed
    ):
        hint += ", and the data looks like NCHW where the model takes NHWC: transpose it by (0, 2, 3, 1)"
    return InputError(f"the model cannot take shape {given}: {cause}", hint)


def deliver(results: Sequence[np.ndarray], out: Sequence[np.ndarray]) -> list[np.ndarray]:
    """No result may lie in the memory of `out`.

    Counts for itself, since `zip` and `enumerate` take longer than a tiny model runs.
    """
    if not isinstance(out, (list, tuple)) or len(out) != len(results):
        raise InputError(f"`out` must be a list of {len(results)} arrays")
    position, separate = 0, True
    for target in out:
        result = results[position]
        if not (
            isinstance(target, np.ndarray) and target.shape == result.shape and target.dtype == result.dtype
        ):
            raise _unfit(position, result)
        flags = target.flags
        if not flags.carray:  # Writable, aligned and contiguous.
            if not flags.writeable:
                raise _unfit(position, result)
            if _overlaps_itself(target):
                raise InputError(f"elements of out[{position}] share memory", "give an ordinary array")
        if target.base is not None:
            separate = False
        position += 1
    if position > 1 and not (separate and len({*map(id, out)}) == position):
        _check_apart(out)
    while position:
        position -= 1
        out[position][...] = results[position]
    return [*out]


def _unfit(position: int, result: np.ndarray) -> InputError:
    return InputError(f"out[{position}] must be a writable {result.dtype} array of shape {result.shape}")


def _overlaps_itself(array: np.ndarray) -> bool:
    """Slices and transposes have axes that nest. Only hand-made strides need their addresses listed."""
    axes = sorted((abs(stride), n) for stride, n in zip(array.strides, array.shape, strict=True) if n > 1)
    reach = array.itemsize
    for stride, extent in axes:
        if stride < reach:
            addresses = sum(np.ix_(*(np.arange(n) * step for step, n in axes)), np.zeros(1, int))
            return bool(array.size and np.diff(np.sort(addresses, None)).min() < array.itemsize)
        reach += stride * (extent - 1)
    return False


def _check_apart(out: Sequence[np.ndarray]) -> None:
    for first, second in combinations(range(len(out)), 2) if len(out) <= _FEW_ARRAYS else _neighbours(out):
        try:
            shared = np.shares_memory(out[first], out[second], _OVERLAP_WORK)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            shared = True
        if shared:
            names = " and ".join(f"out[{at}]" for at in sorted((first, second)))
            raise InputError(f"{names} share memory", "give each output its own array")


def _neighbours(arrays: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """The pairs of positions whose ranges of addresses meet."""
    reaching: list[tuple[int, int]] = []
    for (start, end), at in sorted((np.lib.array_utils.byte_bounds(a), at) for at, a in enumerate(arrays)):
        reaching = [(other, limit) for other, limit in reaching if limit > start]
        yield from ((other, at) for other, _ in reaching)
        reaching.append((at, end))


def detached(result: np.ndarray, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The result, or a copy if it may lie in one of these arrays."""
    return result.copy() if any(np.may_share_memory(result, each) for each in arrays) else result
