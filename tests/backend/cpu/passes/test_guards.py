"""The guards of Winograd and paired products hold near their thresholds, and each of them is needed."""

from functools import partial

import numpy as np
import pytest

from neurun import Session
from neurun.backend.cpu.passes import conditioning
from neurun.frontend.circle import write_model
from neurun.ir.tensor import F32
from neurun.ops.linear.convolution import Conv2D
from tests.support.models import Builder
from tests.support.own_terms import breach, convolution_sums, truth_of

FAST_KERNELS = {3: "winograd input", 1: "paired product"}  # By the filter's side.
SIDE, DEPTH = 20, 128


def opened(weights):
    """A session that is known to use the fast algorithm, or None."""
    b = Builder()
    x = b.input((1, SIDE, SIDE, DEPTH))
    model = b.model(b.add(Conv2D(stride_h=1, stride_w=1), x, weights, np.zeros(len(weights), F32)))
    session = Session(write_model(model), backend="cpu", threads=1, settings={"NEURUN_CACHE": 0})
    names = {kernel.name for kernel in session.segments[0].kernels}
    return session if FAST_KERNELS[weights.shape[1]] in names else None


def dense(rng, taps):
    weights = rng.standard_normal((128, taps, taps, DEPTH), F32)
    if not opened(weights):
        pytest.skip(f"this processor gains nothing from a {FAST_KERNELS[taps]}")
    return weights


def breach_of(session, data, weights):
    data = data.astype(F32)
    return breach(session.run([data])[0], truth_of(convolution_sums, data, weights))


def uneven_data(rng):
    """Each kind goes by steps from what the guards trust to what they do not."""
    shape, pixels = (1, SIDE, SIDE, DEPTH), (1, SIDE, SIDE, 1)
    blocks = np.kron(rng.random((4, 4)) < 0.5, np.ones((SIDE // 4, SIDE // 4))).reshape(pixels)
    for ratio in (3, 10, 30, 100, 300, 1000):
        yield np.ones(shape) + ratio * blocks
        yield rng.standard_normal(shape) * (1 + ratio * (rng.random(pixels) < 0.02))
        yield rng.random(DEPTH) * ratio ** (0.4 * rng.standard_normal(pixels))
        yield rng.standard_normal(shape) * ratio ** (0.4 * rng.standard_normal(shape))
        yield 1.0 * (rng.random(shape) < 1 / ratio)
        yield rng.random(shape) * (np.arange(DEPTH) <= DEPTH // ratio)


WEIGHTS = {
    "normal": lambda rng, normal: normal,
    "one-signed": lambda rng, normal: np.abs(normal),
    "heavy-tailed": lambda rng, normal: normal * np.exp(rng.standard_normal(normal.shape, F32)),
    "a few zeros": lambda rng, normal: normal * (rng.random(normal.shape) > 0.03),
    "a faint band": lambda rng, normal: np.concatenate(
        [
            normal[..., :5] * F32.type(0.01) ** (rng.random((len(normal), 1, 1, 1), F32) < 0.5),
            normal[..., 5:],
        ],
        -1,
    ),
}


@pytest.mark.parametrize("taps", FAST_KERNELS)
@pytest.mark.parametrize("family", WEIGHTS)
def test_data_around_the_thresholds_keeps_the_bound(family, taps):
    rng = np.random.default_rng(0)
    weights = WEIGHTS[family](rng, dense(rng, taps)).astype(F32)
    session = opened(weights)
    assert session
    assert not any(map(partial(breach_of, session, weights=weights), uneven_data(rng)))


def test_a_sentinel_in_channels_without_weights_hides_nothing_from_the_guard():
    rng = np.random.default_rng(0)
    weights = dense(rng, 3) * (np.arange(DEPTH) >= 16)
    data = rng.standard_normal((1, SIDE, SIDE, DEPTH)) * (np.arange(SIDE)[:, None] % 10 < 5)
    data[..., :16] = 1e22
    assert not breach_of(opened(weights), data, weights)


@pytest.mark.parametrize("taps", FAST_KERNELS)
def test_without_the_check_of_the_data_the_bound_breaks(monkeypatch, taps):
    rng = np.random.default_rng(0)
    weights = dense(rng, taps)
    monkeypatch.setattr(conditioning.Conditioning, "is_enough", lambda _, sure, energy, least: energy >= 0)
    session = opened(weights)
    assert any(breach_of(session, data, weights) for data in uneven_data(rng))


@pytest.mark.parametrize("taps", FAST_KERNELS)
@pytest.mark.parametrize("family", ["whole", "eighths", "one whole filter", "pruned", "infinite"])
def test_some_weights_are_always_summed_plainly(family, taps):
    rng = np.random.default_rng(0)
    weights = dense(rng, taps)
    if family == "pruned":
        weights *= rng.random(weights.shape) < 0.2
    elif family == "infinite":
        weights[5, 0, 0, 7] = np.inf
    else:
        part = weights[:1] if family == "one whole filter" else weights
        part[...] = np.rint(part * 300) / (8 if family == "eighths" else 1)
    assert not opened(weights)
