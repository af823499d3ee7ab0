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
LONG = Spelling(heads=1, queries=290, keys=310, depth=64, channels=24, mask="none")


def opened(spelling, arrays, seen=None, threads=1):
    model = write_model(spelling.model(arrays, seen))
    session = Session(model, backend="cpu", threads=threads, settings={"NEURUN_CACHE": 0})
    assert "scale keys" in {kernel.name for kernel in session.segments[0].kernels}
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


def test_without_the_guard_of_the_scores_the_bound_breaks(monkeypatch):
    monkeypatch.setattr(pairs, "select", lambda trusted, term, refused: term)
    session = opened(LONG, as_inputs(*ordinary()))
    assert keeps_the_bound(session, *ordinary())
    assert not any(keeps_the_bound(session, *matrices) for matrices in uneven(1e3))


def test_ordinary_scores_are_paired(monkeypatch):
    """The bytes change if the guard refuses everything."""
    inputs = as_inputs(*ordinary())
    paired = long_session().run(inputs)[0]
    monkeypatch.setattr(pairs, "select", lambda trusted, term, refused: term * refused)
    changed = (opened(LONG, inputs).run(inputs)[0] != paired).any(-1)
    assert changed.mean() > 0.6  # A third of the sums are always plain.


@pytest.mark.parametrize(
    "spelling",
    [
        LONG._replace(heads=2, group=2, queries=350, keys=300, mask="added", cap=5.0, scaled="both"),
        LONG._replace(heads=2, queries=1000, keys=1000, depth=48, channels=64, value_order=(0, 2, 1, 3)),
    ],
    ids=["masked", "copied"],
)
def test_other_spellings_agree_with_the_reference_on_any_threads(spelling):
    rng = np.random.default_rng(0)
    seen = spelling.window(rng)
    arrays = spelling.arrays(rng, seen)
    first, second = (opened(spelling, arrays, seen, threads).run(arrays) for threads in (1, 3))
    assert first[0].tobytes() == second[0].tobytes()
    assert_same(first, run_reference(spelling.model(arrays, seen), arrays), 1e-5)
