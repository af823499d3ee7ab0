"""Small, ordinary models whose right values a fast product algorithm would miss."""

import numpy as np
import pytest

from neurun import Session
from neurun.frontend.circle import write_model
from neurun.ir.tensor import BOOL, F32, F64, I32
from neurun.ops.base.common import Activation
from tests.support.commands import op
from tests.support.models import Builder
from tests.support.opencl import opencl_backend
from tests.support.own_terms import LARGEST, breach, convolution_sums, matrix_sums, truth_of


@pytest.fixture(params=["cpu", "opencl", "reference"])
def start(request):
    """Opens a model's file on one backend, which must run all of it."""
    if request.param == "opencl":
        opencl_backend()
    return lambda model: Session(write_model(model), backend=request.param, strict=True)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def convolve(b, x, weights, **options):
    return b.add(op("CONV_2D", stride_h=1, stride_w=1, **options), x, weights, np.zeros(len(weights), F32))


def test_a_log_mel_front_end_hears_the_quiet_bands_of_a_tone(start):
    bins, bands, floor = 256, 64, F32.type(1e-10)
    edges = np.geomspace(700, 8700, bands + 2) - 700
    hertz = np.arange(bins) * 8000 / bins
    filters = np.array([np.interp(hertz, edges[n : n + 3], [0, 1, 0]) for n in range(bands)], F32)
    phases = 2 * np.pi * np.outer(np.arange(300, 600), np.arange(2 * bins)) / 16000
    samples = np.round(8000 * sum(np.sin(n * phases) / n for n in range(1, 13))) / 32768
    power = (np.abs(np.fft.rfft(samples * np.hanning(2 * bins))[:, :bins]) ** 2).astype(F32)
    b = Builder()
    energies = b.add(op("FULLY_CONNECTED"), b.input(power.shape), filters, np.full(bands, floor))

    (actual,) = start(b.model(b.add(op("LOG"), energies))).run([power])

    np.testing.assert_allclose(actual, np.log(power.astype(F64) @ filters.T + floor), rtol=0, atol=5e-5)


@pytest.mark.parametrize("rows", [8, 32])
def test_one_hot_rows_pick_whole_numbers_from_a_table(start, rng, rows):
    table, indices = rng.integers(0, 1000, (256, 256), I32), rng.integers(0, 256, rows, I32)
    b = Builder()
    hot = b.add(op("ONE_HOT", axis=-1), b.input((rows,), I32), 256, 1.0, 0.0)
    picked = b.add(op("FULLY_CONNECTED"), hot, table.T.astype(F32))

    (actual,) = start(b.model(b.add(op("CAST"), picked, output=I32))).run([indices])

    np.testing.assert_array_equal(actual, table[indices])


def test_a_box_filter_leaves_a_black_rectangle_black(start, rng):
    image, box = rng.random((1, 128, 128, 3), F32), np.ones((3, 3, 3, 3), F32)
    image[:, 20:70, 35:90] = 0
    b = Builder()
    energy = convolve(b, b.add(op("SQUARE"), b.input(image.shape)), box)
    model = b.model(b.add(op("SQRT"), energy), b.add(op("GREATER"), energy, 0.0, output=BOOL))

    root, lit = start(model).run([image])

    expected = convolution_sums(image.astype(F64) ** 2, box)
    np.testing.assert_allclose(root, np.sqrt(expected), rtol=2.5e-5)
    np.testing.assert_array_equal(lit, expected > 0)


def test_a_huge_pixel_shows_only_in_its_own_windows(start, rng):
    image, weights = rng.random((1, 64, 64, 3), F32), rng.standard_normal((32, 3, 3, 3), F32) / 3
    b = Builder()
    session = start(
        b.model(convolve(b, b.input(image.shape), weights, fused_activation_function=Activation.RELU6))
    )
    truth = truth_of(convolution_sums, image, weights)
    truth = truth._replace(value=truth.value.clip(0, 6))
    for value in (65535, 1e6, 1e10, LARGEST):
        image[0, 30, 30] = value
        (actual,) = session.run([image])
        actual[:, 29:32, 29:32] = truth.value[:, 29:32, 29:32]
        assert not breach(actual, truth), value


@pytest.mark.parametrize("size", [1e4, 1e6, 1e9])
def test_an_outlier_feature_with_weights_to_match_is_one_term_among_others(start, rng, size):
    data, weights = rng.standard_normal((2, 256, 256), F32)
    data[:, 7] *= size
    weights[8:, 7] /= size
    weights[:8] *= 1e-12  # Dead neurons, which never learnt to match it.
    b = Builder()

    (actual,) = start(b.model(b.add(op("FULLY_CONNECTED"), b.input(data.shape), weights))).run([data])

    assert not breach(actual, truth_of(matrix_sums, data, weights))
