"""Turns an image file into a model's input: upright, resized, laid out and normalised."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import numpy as np

from neurun import ConfigError, InputError, TensorInfo
from nnpackage_run.errors import FileError, UsageError

if TYPE_CHECKING:
    from PIL.Image import Image

Numbers = tuple[float, ...]

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP")
_MODES = {3: "RGB", 1: "L", 4: "RGBA"}  # By channels, the likeliest first.


def image_input(
    path: str, info: TensorInfo, shape: tuple[int, ...] | None, mean: Numbers | None, std: Numbers | None
) -> np.ndarray:
    """`shape` replaces the model's. An unknown length that it stores as 1 takes the image's."""
    if shape is None:
        pairs = zip(info.shape, info.signature, strict=True)
        shape = tuple(declared if stored == 1 else stored for stored, declared in pairs)
    height, width, channels, planar = _layout(shape, info)
    values = _normalized(_pixels(path, _MODES[channels], width, height), info, mean, std)
    if len(shape) == 2:
        return values[..., 0]
    values = np.ascontiguousarray(values.transpose(2, 0, 1)) if planar else values
    return values[None] if len(shape) == 4 else values


def takes_bytes(info: TensorInfo) -> bool:
    """Whether pixels fill the input's range as they are."""
    return info.dtype in (np.uint8, np.int8)


def _layout(shape: tuple[int, ...], info: TensorInfo) -> tuple[int, int, int, bool]:
    """Height, width, channels, and whether the channels come first."""
    if len(shape) == 2 and 1 not in shape:
        return shape[0], shape[1], 1, False
    if len(shape) in (3, 4):
        first, middle, last = shape[-3:]
        for channels in _MODES:
            if last == channels:
                return first, middle, channels, False
            if first == channels:
                return middle, last, channels, True
    raise InputError(
        f"input {info.name!r} has shape {list(shape)}, which is not that of an image",
        "it needs 1, 3 or 4 channels, as NHWC or NCHW; give other data as .npy, .npz or .h5",
    )


def _pixels(path: str, mode: str, width: int, height: int) -> np.ndarray:
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise ConfigError("reading images needs Pillow", "install this package's `images` extra") from error
    try:
        # Pillow warns of damaged metadata that it then does without.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as stored:
            image = _in_mode(ImageOps.exif_transpose(stored), mode)
    except MemoryError:
        raise
    except Exception as error:  # Its decoders report damage with many types.
        raise FileError(f"cannot read {path} as an image: {error}", "replace or remove it") from error
    size = image.width if width < 0 else width, image.height if height < 0 else height
    return np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR)))


def _in_mode(image: Image, mode: str) -> Image:
    from PIL import Image

    if image.mode.startswith("I"):  # Converting 16-bit grey would clip it, not scale it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def _normalized(
    pixels: np.ndarray, info: TensorInfo, mean: Numbers | None, std: Numbers | None
) -> np.ndarray:
    if mean is None and std is None and takes_bytes(info):
        return pixels if info.dtype == np.uint8 else (pixels ^ 0x80).view(np.int8)
    shift, scale = (np.array(each, np.float32) for each in (mean or (0,), std or (1,)))
    for flag, numbers in (("--mean", shift), ("--std", scale)):
        if len(numbers) not in (1, channels := pixels.shape[-1]):
            raise UsageError(
                f"{flag} has {len(numbers)} numbers, but the channels of input {info.name!r} are {channels}",
                "give one number, or one for each channel",
            )
    values = (pixels / np.float32(_unit(np.concatenate([shift, scale]))) - shift) / scale
    if info.dtype.kind == "f":
        return values.astype(info.dtype, copy=False)
    if info.quantization is not None and info.quantization.scales.all():
        return info.quantization.quantize(values, info.dtype)
    if mean or std:
        raise UsageError(
            f"input {info.name!r} takes plain {info.dtype}, which cannot hold normalised pixels",
            "leave out --mean and --std",
        )
    return pixels.astype(info.dtype)


def _unit(numbers: np.ndarray) -> int:
    """TensorFlow's recipes count pixels up to 255, and PyTorch's up to 1."""
    if not ((numbers > 0) & (numbers < 1)).any():
        return 1
    if (numbers > 1).any():
        raise UsageError(
            "--mean and --std mix numbers below 1 with numbers above 1",
            "give both for pixels from 0 to 255, or both for pixels from 0 to 1",
        )
    return 255
