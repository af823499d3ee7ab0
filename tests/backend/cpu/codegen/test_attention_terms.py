"""Long attention, whose products may be paired, answers to its own terms, and each guard is needed."""

from functools import cache

import numpy as np
import pytest

from neurun import Session
from neurun.backend.cpu.codegen.attention import pairs
from neurun.backend.cpu.host import host_target
from neurun.frontend.circle import write_model
from neurun.ir.tensor import F32
from tests.support.attention import Spelling
from tests.support.models import assert_same, run_reference
from tests.support.own_terms import BOUND, data_families

pytestmark = pytest.mark.skipif(
    not (host_target().core.spare_adders and host_target().has_masks), reason="pairs gain nothing here"
)
LONG = Spelling(heads=1, queries=508, keys=311, depth=64, channels=64, mask="none")


def opened(spelling, arrays, seen=None, threads=1):
    model = write_model(spelling.model(arrays, seen))
    session = Session(model, backend="cpu", threads=threads, settings={"NEURUN_CACHE": 0})
    assert "scale heads" in {kernel.name for kernel in session.segments[0].kernels}
    return session


def ordinary(spelling=LONG):
    rng = np.random.default_rng(0)
    sizes = [(spelling.queries, spelling.depth), (spelling.keys, spelling.depth)]
    return [rng.standard_normal(size) for size in (*sizes, (spelling.keys, spelling.channels))]


def as_inputs(queries, keys, values):
    return [each.astype(F32) for each in (queries[None, :, None], keys[None, None], values[None, None])]


@cache
def long_session():
    return opened(LONG, as_inputs(*ordinary()))


def keeps_the_bound(session, *matrices):
    """Each score may be off by its share of its terms, and then the sum of the values by its own."""
    inputs = as_inputs(*matrices)
    actual = session.run(inputs)[0].squeeze()
    queries, keys, values = (each.squeeze().astype(float) for each in inputs)
    with np.errstate(all="ignore"):
        queries /= queries.shape[-1] ** 0.5
        scores, terms = queries @ keys.T, np.abs(queries) @ np.abs(keys).T
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        shares /= shares.sum(-1, keepdims=True)
        exact, slack = shares @ values, BOUND * np.where(shares > 0, terms, 0)
        slack += (shares * slack).sum(-1, keepdims=True) + BOUND
        allowed = (shares * np.expm1(slack)) @ np.abs(values) + 1e-37 * np.abs(values).max(0, initial=1)
        close = np.abs(actual - exact) <= allowed
    # Rounding decides which of several huge scores wins, and so what meets an infinite value.
    undecided = np.where(np.isfinite(terms), terms, 0).max(-1, keepdims=True) > 1 / BOUND
    same = (actual == exact) | (np.isnan(actual) & np.isnan(exact))
    return bool((np.where(np.isfinite(exact), close, same) | undecided).all())


@pytest.mark.parametrize("operand", range(3), ids=["queries", "keys", "values"])
def test_every_family_of_data_keeps_the_bound(operand):
    matrices = ordinary()
    for name, data in data_families(np.random.default_rng(1), matrices[operand].shape).items():
        matrices[operand] = data
        assert keeps_the_bound(long_session(), *matrices), name


def apart(ratio):
    """Queries are large where keys are small, and the other way round."""
    queries, keys, values = ordinary()
    sizes = np.where(np.arange(LONG.depth) % 4 < 2, ratio, 1 / ratio)
    return queries * sizes, keys / sizes, values


def one_sided(ratio, operand):
    """One side would pass alone. The other has one large pair, which meets zeros."""
    matrices, pair = ordinary(), [0, LONG.depth // 2]
    matrices[operand][:, pair], matrices[1 - operand][:, pair] = ratio, 0
    return matrices


def uneven(ratio):
    return [apart(ratio), one_sided(ratio**2, 0), one_sided(ratio**2, 1)]


@pytest.mark.parametrize("ratio", [1.2, 1.5, 2, 3, 5, 10, 100, 1e4])
def test_scores_around_the_threshold_keep_the_bound(ratio):
    assert all(keeps_the_bound(long_session(), *matrices) for matrices in uneven(ratio))


def faint_values(ratio):
    """A channel is faint at the keys that have a share, which are many or few."""
    for live in np.random.default_rng(2).random(LONG.keys) < np.array([[0.6], [0.2]]):
        for level in (0, 30):
            queries, keys, values = ordinary()
            queries /= 100  # Which leaves the scores next to no slack.
            queries[:, 0], keys[:, 0] = 1, np.where(live, 0, -300)
            values += level
            values[live, :5] /= ratio
            yield queries, keys, values


@pytest.mark.parametrize("ratio", [10, 30, 100, 300, 1e3, 1e4, 1e6, np.inf])
def test_values_around_the_threshold_keep_the_bound(ratio):
    assert all(keeps_the_bound(long_session(), *matrices) for matrices in faint_values(ratio))


def test_without_the_guard_of_the_scores_the_bound_breaks(monkeypatch):
    monkeypatch.setattr(pairs, "_or_refused", lambda trusted, value: value)
    session = opened(LONG, as_inputs(*ordinary()))
    assert keeps_the_bound(session, *ordinary())
    assert not any(keeps_the_bound(session, *matrices) for matrices in uneven(1e3))


def test_without_the_guard_of_the_values_the_bound_breaks(monkeypatch):
    monkeypatch.setattr(pairs, "ERROR_SPREAD", 0)
    session = opened(LONG, as_inputs(*ordinary()))
    assert keeps_the_bound(session, *ordinary())
    assert not any(keeps_the_bound(session, *matrices) for matrices in faint_values(1e6))


@pytest.mark.parametrize("refusing", ["ERROR_SPREAD", "UNIT"], ids=["values", "scores"])
def test_ordinary_data_is_paired(monkeypatch, refusing):
    """The bytes change if a guard refuses everything. A third of the sums are always plain."""
    inputs = as_inputs(*ordinary())
    monkeypatch.setattr(pairs, refusing, 1e6)
    plain = opened(LONG, inputs).run(inputs)[0]
    monkeypatch.undo()
    assert (plain != long_session().run(inputs)[0]).any(-1).mean() > 0.6


def test_whole_numbers_sum_exactly():
    """Scores of millions differ by 0 or 8, or leave each query a single key."""
    queries, keys, values = (np.rint(each * 300) for each in ordinary())
    queries[:], queries[:, :2] = keys[0], 1
    keys[1:3] = keys[0]
    keys[1, :2] += 100, -100
    keys[2, 0] += 8
    shares = np.exp([0, 0, 1]) / np.exp([0, 0, 1]).sum()
    actual = long_session().run(as_inputs(queries, keys, values))[0].squeeze()
    np.testing.assert_allclose(actual, np.tile(shares @ values[:3], (LONG.queries, 1)), atol=1e-3)
    keys, values = np.rint(ordinary()[1] * 300), values * 97
    chosen = np.arange(LONG.queries) % LONG.keys
    np.testing.assert_array_equal(
        long_session().run(as_inputs(keys[chosen], keys, values))[0].squeeze(), values[chosen]
    )


@pytest.mark.parametrize(
    "spelling",
    [
        LONG._replace(heads=2, group=2, queries=350, keys=300, mask="added", cap=5.0, scaled="both"),
        LONG._replace(heads=2, queries=1000, keys=1000, depth=48, channels=62, value_order=(0, 2, 1, 3)),
    ],
    ids=["masked", "interleaved heads"],
)
def test_other_spellings_agree_with_the_reference_on_any_threads(spelling):
    rng = np.random.default_rng(0)
    seen = spelling.window(rng)
    arrays = spelling.arrays(rng, seen)
    first, second = (opened(spelling, arrays, seen, threads).run(arrays) for threads in (1, 3))
    assert first[0].tobytes() == second[0].tobytes()
    assert_same(first, run_reference(spelling.model(arrays, seen), arrays), 1e-5)
