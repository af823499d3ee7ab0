import numpy as np
import pytest

from neurun.ops.features.audio import AudioSpectrogram, Mfcc
from tests.support.agreement import agreed, refused
from tests.support.litert import run_litert
from tests.support.models import random_array, single_op_model, tensor


def like_litert(op, values, *constants):
    operands = tensor(values.shape), *constants
    expected = run_litert(single_op_model(op, *operands), [values], "builtin")
    agreed(op, *operands, inputs=[values], expected=expected, lowers=False, tolerance=1e-6)


@pytest.mark.parametrize(
    ("window", "stride", "squared"), [(480, 160, True), (64, 100, False), (2000, 1, True)]
)
def test_spectrogram(rng, window, stride, squared):
    op = AudioSpectrogram(window_size=window, stride=stride, magnitude_squared=squared)
    like_litert(op, random_array(rng, (1600, 1)))


def cepstrum(lowest, highest, bands, count):
    limits = {"lower_frequency_limit": lowest, "upper_frequency_limit": highest}
    return Mfcc(filterbank_channel_count=bands, dct_coefficient_count=count, **limits)


@pytest.mark.parametrize("op", [cepstrum(20, 4000, 40, 13), cepstrum(0, 8000, 10, 10)])
def test_cepstrum(rng, op):
    like_litert(op, random_array(rng, (2, 5, 257)) ** 2, np.int32(16000))


def test_refusals():
    refused("its window", AudioSpectrogram(window_size=8), tensor((16, 1)))
    refused("11 coefficients from 10 bands", cepstrum(20, 4000, 10, 11), tensor((1, 1, 9)), 16000)
    inputs = [np.ones((1, 1, 9), np.float32)]
    refused("sample rate of 100", cepstrum(20, 4000, 10, 4), tensor((1, 1, 9)), 100, inputs=inputs)
