import numpy as np
import pytest

from neurun import Session
from neurun.analysis import verify
from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.codegen.attention import tiling
from neurun.backend.cpu.host import host_target, host_targets
from neurun.config import Tuning
from neurun.ops.elementwise.binary import Add, Mul
from neurun.ops.linear.matmul import BatchMatMul
from neurun.ops.movement.shaping import Transpose
from neurun.ops.reduction.softmax import Softmax
from tests.support.attention import LOWEST, Spelling
from tests.support.models import Builder, assert_same, random_inputs, run_reference
from tests.support.primitives import check, random_attention

ISAS = [target.isa for target in host_targets()]
TOKEN, PROMPT = Spelling(group=3, value_order=(0, 1, 3, 2)), Spelling(queries=70)
FORMS = pytest.mark.parametrize("spelling", [TOKEN, PROMPT], ids=["token", "prompt"])


def kernels(session):
    return [kernel.name for segment in session.segments for kernel in segment.kernels]


def fused(model, **options):
    session = Session(model, backend="cpu", strict=True, **options)
    assert "attention" in kernels(session)
    assert "matrix product" not in kernels(session)
    return session


def first_keys(spelling, count):
    return np.tile(np.arange(spelling.keys) < count, (spelling.queries, 1))


def prepared(spelling, seen):
    arrays = spelling.arrays(np.random.default_rng(0), seen)
    return spelling.model(arrays, seen), arrays


@pytest.mark.parametrize("seed", range(30))
def test_any_spelling_is_one_kernel_that_agrees_with_the_reference(seed):
    rng = np.random.default_rng(seed)
    spelling = Spelling.drawn(rng)
    model, arrays = prepared(spelling, spelling.window(rng))
    actual = fused(model, settings={"NEURUN_ISA": ISAS[seed % len(ISAS)]}).run(arrays)
    assert_same(actual, run_reference(model, arrays), 1e-5)


@pytest.mark.parametrize("reduced", [False, True], ids=["paired", "rounded"])
@pytest.mark.parametrize("seed", range(4))
def test_any_spelling_with_scaled_heads(seed, reduced, monkeypatch):
    if not (host_target().is_x86 if reduced else host_target().core.spare_adders and host_target().has_masks):
        pytest.skip("this processor has no such products")
    monkeypatch.setattr(tiling, "_pays", lambda *_: True)
    rng = np.random.default_rng(seed)
    spelling = Spelling.drawn(rng)._replace(key_order=(0, 2, 1, 3), new=0, queries=int(rng.integers(9, 130)))
    spelling = spelling._replace(depth=spelling.depth + spelling.depth % 2)
    if seed % 2:
        spelling = spelling._replace(mask="none", keys=int(rng.integers(80, 400)))
    model, arrays = prepared(spelling, spelling.window(rng))
    isa = ISAS[seed % len(ISAS) * reduced]
    session = fused(
        model, threads=2, settings={"NEURUN_ISA": isa, "FP16_ENABLE": int(reduced), "NEURUN_CACHE": 0}
    )
    assert kernels(session).count("scale heads") >= 1 + seed % 2
    assert_same(session.run(arrays), run_reference(model, arrays), 1e-3 if reduced else 1e-5)


@pytest.mark.parametrize("isa", ISAS[:2])
def test_long_heads_that_lie_among_each_other_are_copied(isa):
    order = (0, 2, 1, 3)
    spelling = Spelling(
        queries=260, keys=500, depth=130, channels=131, key_order=order, value_order=order, mask="none"
    )
    model, arrays = prepared(spelling, first_keys(spelling, 1))
    session = fused(model, settings={"NEURUN_ISA": isa})
    assert kernels(session).count("copy") == 2
    assert_same(session.run(arrays), run_reference(model, arrays), 1e-5)


@pytest.mark.parametrize("isa", ISAS)
def test_operands_of_any_strides(isa):
    for seed in range(6):
        rng = np.random.default_rng([seed, ISAS.index(isa)])
        assert "attention" in check(CpuBackend(Tuning(isa, threads=2)), random_attention(rng), rng)


@pytest.mark.parametrize("grouping", ["broadcast", "ones"])
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 1, 3, 2)])
def test_caches_are_read_where_they_lie(grouping, order):
    spelling = TOKEN._replace(scaled="both", mask="none", grouping=grouping, key_order=order)
    assert kernels(fused(prepared(spelling, first_keys(spelling, 9))[0])) == ["attention"]


@FORMS
def test_a_cache_is_not_copied_to_join_its_new_rows(spelling):
    spelling = spelling._replace(new=spelling.queries, group=2, mask="constant", scaled="both")
    model, arrays = prepared(spelling, np.roll(first_keys(spelling, 100), -80, 1))
    session = fused(model)
    assert kernels(session) == ["elementwise", "elementwise", "attention"]
    assert_same(session.run(arrays), run_reference(model, arrays), 1e-5)


@pytest.mark.parametrize("spelling", [TOKEN._replace(heads=5, keys=2000), PROMPT._replace(queries=250)])
def test_the_threads_change_no_byte(spelling):
    model, arrays = prepared(spelling, spelling.window(np.random.default_rng(1)))
    assert len({fused(model, threads=count).run(arrays)[0].tobytes() for count in (1, 2, 3)}) == 1


@FORMS
@pytest.mark.parametrize(("mask", "hidden"), [("added", -np.inf), ("added", LOWEST), ("select", -1e35)])
def test_blocks_of_hidden_keys_are_never_read(spelling, mask, hidden):
    spelling = spelling._replace(mask=mask, hidden=hidden, value_order=(0, 1, 2, 3))
    model, arrays = prepared(spelling, np.roll(first_keys(spelling, 30), 70, 1))
    expected = run_reference(model, arrays)
    for cache in arrays[1:3]:
        cache[:, :, :64], cache[:, :, 128:] = np.nan, np.inf
    assert_same(fused(model).run(arrays), expected, 1e-5)


@FORMS
def test_nan_and_infinity_that_are_seen_show_as_in_the_plain_graph(spelling):
    model, arrays = prepared(spelling, first_keys(spelling, 100))
    session = fused(model)
    for operand, place, value in [(0, 3, np.nan), (1, 3, np.nan), (2, 3, np.inf), (3, 190, np.nan)]:
        spoiled = [each.copy() for each in arrays]
        spoiled[operand].flat[place] = value
        expected = run_reference(model, spoiled)
        assert not np.isfinite(expected[0]).all()
        assert_same(session.run(spoiled), expected, 1e-5)


@FORMS
@pytest.mark.parametrize("hidden", [-np.inf, LOWEST])
def test_a_row_that_is_all_masked_gives_nan_or_the_mean_as_the_plain_graph_does(spelling, hidden):
    seen = first_keys(spelling, 10)
    seen[0] = False
    model, arrays = prepared(spelling._replace(hidden=hidden), seen)
    expected = run_reference(model, arrays)
    assert np.isnan(expected[0][0, 0]).all() == (hidden == -np.inf)
    assert_same(fused(model).run(arrays), expected, 1e-5)


@FORMS
@pytest.mark.parametrize("hidden", [-1e4, -1e9, -1e20])
def test_a_huge_score_outweighs_a_finite_mask(spelling, hidden):
    model, arrays = prepared(spelling._replace(hidden=hidden), first_keys(spelling, 10))
    arrays[0][:], arrays[1][:, :, 150] = 1, -hidden
    expected = run_reference(model, arrays)
    values = arrays[2].transpose(np.argsort(spelling.value_order))
    np.testing.assert_array_equal(expected[0][0, 0, 0], values[0, 0, 150])
    assert_same(fused(model).run(arrays), expected, 1e-6)


@FORMS
def test_the_mean_of_huge_values_does_not_overflow(spelling):
    model, arrays = prepared(spelling._replace(mask="none"), first_keys(spelling, 1))
    arrays[0][:], arrays[2][:] = 0, 3e38
    np.testing.assert_allclose(fused(model).run(arrays)[0], 3e38, rtol=1e-5)


def test_a_mask_that_multiplies_the_scores_hides_nothing():
    b = Builder()
    queries, keys, mask = b.input((2, 1, 8)), b.input((2, 130, 8)), b.input((130,))
    scores = b.add(Mul(), b.add(Add(), b.add(BatchMatMul(adj_y=True), queries, keys), 1.0), mask)
    model = b.model(b.add(BatchMatMul(), b.add(Softmax(beta=1.0), scores), keys))
    inputs = random_inputs(model, np.random.default_rng(0))
    inputs[2][64:] = -1e35
    assert_same(fused(model).run(inputs), run_reference(model, inputs), 1e-5)


@pytest.mark.parametrize(("queries", "depth"), [(56, 2), (2600, 2), (2600, 6)])
def test_the_shallowest_heads(queries, depth):
    """Their last few queries need more room on the stack than a whole tile."""
    spelling = Spelling(queries=queries, keys=2, depth=depth, channels=2, mask="none")
    model, arrays = prepared(spelling, first_keys(spelling, 1))
    assert_same(fused(model).run(arrays), run_reference(model, arrays), 1e-5)


@FORMS
def test_the_deepest_heads(spelling):
    model, arrays = prepared(spelling._replace(depth=512, channels=512), first_keys(spelling, 70))
    assert_same(fused(model, threads=2).run(arrays), run_reference(model, arrays), 1e-5)


def test_layers_share_the_work_on_their_mask():
    def count(layers):
        b = Builder()
        x, mask = b.input((2, 130, 16)), b.input((130, 130))
        for _ in range(layers):
            scores = b.add(Add(), b.add(BatchMatMul(adj_y=True), x, x), mask)
            x = b.add(BatchMatMul(), b.add(Softmax(beta=1.0), scores), x)
        return len(kernels(fused(b.model(x))))

    assert count(3) == count(1) + 2


@pytest.mark.parametrize("flaw", ["shares are output", "softmax over queries", "sum over queries"])
def test_what_only_looks_like_attention_stays_right(flaw):
    b = Builder()
    queries, keys, values = (b.input((2, 20, 8)) for _ in range(3))
    scores = b.add(BatchMatMul(adj_y=True), queries, keys)
    if flaw == "softmax over queries":
        scores = b.add(Transpose(), scores, [0, 2, 1])
    shares = b.add(Softmax(beta=1.0), scores)
    mixed = b.add(BatchMatMul(adj_x=flaw == "sum over queries"), shares, values)
    model = b.model(mixed, shares) if flaw == "shares are output" else b.model(mixed)
    inputs = random_inputs(model, np.random.default_rng(0))
    assert_same(Session(model, backend="cpu").run(inputs), run_reference(model, inputs), 1e-5)


def test_verify_checks_the_kernel():
    model, arrays = prepared(PROMPT._replace(group=2), PROMPT.window(np.random.default_rng(2)))
    verdict = verify(model, arrays, backend="cpu")
    assert verdict.fault is None
    assert verdict.kernels
