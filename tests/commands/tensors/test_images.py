import sys

import numpy as np
import pytest
from PIL import Image

from neurun import NeurunError, TensorInfo
from nnpackage_run.tensors.images import image_input
from tests.support.models import tensor

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)
GREY = np.asarray(Image.fromarray(PIXELS).convert("L"))
PLANES = PIXELS.transpose(2, 0, 1)


def loaded(like, image=None, mean=None, std=None, **saving):
    (image or Image.fromarray(PIXELS)).save("a.png", **saving)
    return image_input("a.png", TensorInfo.of(like), None, mean, std)


@pytest.mark.parametrize(
    "expected",
    [PIXELS[None], PIXELS, PLANES[None], PLANES, GREY, GREY[None], GREY[None, None], GREY[None, ..., None]],
    ids=lambda each: str(each.shape),
)
def test_the_layout_is_the_models(expected):
    np.testing.assert_array_equal(loaded(tensor(expected.shape)), expected.astype(np.float32), strict=True)


def test_the_size_is_the_models_unless_it_has_none():
    assert loaded(tensor((1, 3, 12, 7))).shape == (1, 3, 12, 7)
    assert loaded(tensor((1, 1, 1, 3), signature=(-1, -1, -1, 3))).shape == (1, 6, 5, 3)
    assert loaded(tensor((1, 3, 1, 1), signature=(1, 3, -1, -1))).shape == (1, 3, 6, 5)


@pytest.mark.parametrize(
    ("mean", "std", "expected"),
    [
        ((127.5,), (127.5,), PIXELS / 127.5 - 1),
        ((0.5,), (0.5,), PIXELS / 127.5 - 1),
        (None, (255,), PIXELS / 255),
        ((0.4, 0.5, 0.6), (0.1, 0.2, 0.3), (PIXELS / 255 - [0.4, 0.5, 0.6]) / [0.1, 0.2, 0.3]),
    ],
)
def test_normalising(mean, std, expected):
    np.testing.assert_allclose(loaded(tensor((6, 5, 3)), None, mean, std), expected, atol=1e-5)


def test_quantised_inputs_take_bytes_or_normalised_pixels():
    signed = tensor((6, 5, 3), "int8", scale=0.25, zero_point=-100)
    np.testing.assert_array_equal(loaded(tensor((6, 5, 3), "uint8", scale=0.1)), PIXELS, strict=True)
    np.testing.assert_array_equal(loaded(signed), PIXELS.astype(int) - 128)
    expected = np.clip(PIXELS.astype(int) * 2 - 200, -128, 127)
    np.testing.assert_array_equal(loaded(signed, None, (50,), (2,)), expected)


def test_exif_turns_a_photograph_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = Image.fromarray(np.rot90(PIXELS))
    np.testing.assert_array_equal(loaded(tensor((6, 5, 3)), sideways, exif=exif), PIXELS)


def test_palettes_transparency_and_16_bits():
    colour, palette = tensor((1, 2, 3)), Image.new("P", (2, 1))
    palette.putpalette([10, 20, 30, 40, 50, 60])
    palette.putpixel((1, 0), 1)
    assert loaded(colour, palette).tolist() == [[[10, 20, 30], [40, 50, 60]]]
    assert loaded(colour, palette, transparency=1).tolist() == [[[10, 20, 30], [255] * 3]]
    clear = Image.fromarray(np.uint8([[[1, 2, 3, 255], [0, 0, 0, 0]]]))
    assert loaded(colour, clear).tolist() == [[[1, 2, 3], [255] * 3]]
    assert loaded(colour, Image.fromarray(np.uint16([[0x1234, 0xFFFF]]))).tolist() == [
        [[0x12] * 3, [255] * 3]
    ]


@pytest.mark.parametrize(
    ("like", "mean", "std", "problem"),
    [
        (tensor((1, 784)), None, None, "not that of an image"),
        (tensor((1, 6, 5, 1)), (1, 2, 3), None, "--mean has 3 numbers"),
        (tensor((1, 6, 5, 3)), (127.5,), (0.5,), "mix numbers"),
        (tensor((1, 6, 5, 3), "uint8"), (127.5,), None, "plain uint8"),
    ],
)
def test_refusals(like, mean, std, problem):
    with pytest.raises(NeurunError, match=problem):
        loaded(like, None, mean, std)


def test_a_damaged_file_and_a_missing_pillow_are_explained(tmp_path, monkeypatch):
    info = TensorInfo.of(tensor((6, 5, 3)))
    Image.fromarray(PIXELS).save("a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:70])
    with pytest.raises(NeurunError, match=r"cannot read a\.png as an image"):
        image_input("a.png", info, None, None, None)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(NeurunError, match="`images` extra"):
        image_input("a.png", info, None, None, None)
