import json
import tracemalloc

import numpy as np
import pytest

from nnpackage_run.tensors.compare import Tolerance, compare_files
from nnpackage_run.tensors.files import TensorFile

f32 = np.float32
A, B = f32([1, 2, 3]), f32([4, 5, 6])


def compare(actual, expected, quantised=None, **tolerance):
    files = (
        TensorFile(name, {str(i): np.asarray(array) for i, array in enumerate(arrays)}, {})
        for name, arrays in (("a.h5", actual), ("b.h5", expected))
    )
    return compare_files(*files, Tolerance(**tolerance), quantised)


NEVER = {
    "swapped": ([A, B], [B, A]),
    "missing": ([A], [A, B]),
    "extra": ([A, B], [A]),
    "another rank": ([A], [A[None]]),
    "another float": ([A], [A.astype(np.float64)]),
    "another kind": ([A], [A.astype(np.int32)]),
    "nan in actual": ([f32([np.nan, 2, 3])], [A]),
    "nan in expected": ([A], [f32([np.nan, 2, 3])]),
    "infinity in expected": ([A], [f32([np.inf, 2, 3])]),
    "opposite infinities": ([f32([-np.inf, 2, 3])], [f32([np.inf, 2, 3])]),
    "no tensors": ([], []),
    "no elements": ([f32([]), np.int32([[]])], [f32([]), np.int32([[]])]),
    "only nan": ([A, f32([np.nan] * 3)], [A, f32([np.nan] * 3)]),
    "nothing finite": ([f32([np.inf, np.nan])], [f32([np.inf, np.nan])]),
    "zeros for small values": ([f32([0, 0, 0])], [f32([1e-4, -1e-4, 5e-5])]),
    "neighbouring int64": ([np.int64([2**62])], [np.int64([2**62 + 1])]),
    "wrapping int64": ([np.int64([-(2**63)])], [np.int64([2**63 - 1])]),
    "strings": ([np.array([b"a"], object)], [np.array([b"b"], object)]),
}


@pytest.mark.parametrize("tolerance", [{}, {"rtol": 1e-3}, {"steps": 1}])
@pytest.mark.parametrize("case", NEVER)
def test_never_a_pass(case, tolerance):
    comparison = compare(*NEVER[case], **tolerance)

    assert not comparison.matches
    assert any("DIFFERS" in line or "not comparable" in line for line in comparison.lines())
    assert json.loads(json.dumps(comparison.as_json(), allow_nan=False))["matches"] is False


@pytest.mark.parametrize(
    ("actual", "expected", "tolerance", "matches"),
    [
        (100.0009, 100, {}, True),
        (100.0012, 100, {}, False),
        (0.01009, 0.01, {}, True),
        (0.01011, 0.01, {}, False),
        (0.0009, 0, {}, True),
        (100.5, 100, {"atol": 0.6}, True),
        (100.0001, 100, {"atol": 0}, False),
        (100.5, 100, {"rtol": 0.006}, True),
        (100.5, 100, {"rtol": 0.004}, False),
        (100.5, 100, {"rtol": 0.004, "atol": 0.2}, True),
        ([np.nan, 1], [np.nan, 1], {}, True),
        ([np.inf, 1], [np.inf, 1], {"rtol": 0}, True),
        ([1e9, 0.502], [1e9, 0.5], {}, False),
    ],
)
def test_float_tolerances(actual, expected, tolerance, matches):
    assert compare([f32(actual)], [f32(expected)], **tolerance).matches == matches


def test_the_report_places_and_sizes_the_differences():
    expected = np.arange(6, dtype=f32).reshape(2, 3)
    actual = expected + f32([[0, 0.5, 0], [0, 0, -2]])

    (output,) = compare([actual], [expected]).outputs

    assert (output.count, output.first, output.largest_error, output.largest_at) == (2, [0, 1], 2, [1, 2])
    assert output.cosine == pytest.approx(45.5 / np.sqrt(40.25 * 55))
    assert not output.rounding
    assert {label: n for label, n in output.histogram.items() if n} == {"0": 4, "<=1": 1, ">1": 1}


def test_a_small_share_of_a_large_output_looks_like_rounding():
    (output,) = compare([f32([5000.002])], [f32([5000])]).outputs

    assert (output.matches, output.rounding) == (False, True)


def test_an_error_beside_a_huge_element_does_not_look_like_rounding():
    (output,) = compare([f32([-1e9, 1, 2, 4])], [f32([-1e9, 1, 2, 3])]).outputs

    assert (output.matches, output.rounding) == (False, False)


def test_an_empty_output_beside_others_is_an_answer():
    assert compare([A, f32([])], [A, f32([])]).matches


def test_a_stored_allowance_widens_the_default_for_its_own_element():
    def against_golden(actual, allowance=(0.5, 0, 0), **tolerance):
        golden = TensorFile("b.h5", {"0": A}, {}, {"0": f32(allowance)})
        return compare_files(TensorFile("a.h5", {"0": f32(actual)}, {}), golden, Tolerance(**tolerance))

    assert against_golden([1.4, 2.0005, 3]).matches
    assert not against_golden([1, 2.4, 3]).matches
    assert not against_golden([1.4, 2, 3], atol=0.1).matches
    assert "tests nothing" in against_golden(A, allowance=[5, 5, 5]).outputs[0].problem


def test_tensors_with_other_names_are_not_comparable():
    first, second = (TensorFile(f"{name}.h5", {"0": A}, {"0": name}) for name in ("logits", "boxes"))

    assert "boxes.h5 names it 'boxes'" in compare_files(first, second, Tolerance()).outputs[0].problem
    assert not compare_files(first, second, Tolerance()).matches
    assert compare_files(first, second._replace(names={}), Tolerance()).matches


def test_swapped_outputs_get_a_hint():
    assert "equals expected output 1" in compare([A, B], [B, A]).outputs[0].notes[0]


def test_steps_apply_to_quantised_tensors_only():
    actual, expected = [np.int8([-128, 5])], [np.int8([-127, 5])]

    assert "XNNPACK" in compare(actual, expected).lines()[-1]
    assert compare(actual, expected, steps=1).matches
    assert not compare(actual, expected, quantised=set(), steps=1).matches
    assert not compare([np.int32([1])], [np.int32([2])], steps=1).matches
    assert not compare([np.int8([-128])], [np.int8([127])], steps=1).matches


def test_booleans_equal_their_bytes():
    assert compare([np.array([True, False])], [np.uint8([1, 0])]).matches
    assert not compare([np.array([True, False])], [np.uint8([1, 1])], steps=1).matches


@pytest.mark.parametrize(
    ("actual", "k", "matches"),
    [
        ([0.5, 0.4, 0.0, 0.1], 1, True),
        ([0.4, 0.5, 0.0, 0.1], 1, False),
        ([0.4, 0.5, 0.0, 0.1], 2, True),
        ([0.5, 0.4, 0.0, 0.1], 3, True),  # The last two are tied in the expected scores.
        ([0, 0, 0, 0], 1, False),
        ([0.5, 0.4, 0.0, np.nan], 1, False),
        ([0.5, 0.4, 0.0, 0.1], 4, False),  # Any ranking has the same top 4, so the tolerance decides.
    ],
)
def test_top_k(actual, k, matches):
    assert compare([f32([actual])], [f32([[0.7, 0.2, 0.05, 0.05]])], top_k=k).matches == matches


@pytest.mark.parametrize("golden", [f32([[0, 0, 0]]), f32([[1, 1, 1], [2, 2, 2]]), np.int8([[-128] * 3])])
@pytest.mark.parametrize("offsets", [0, [0, 1, 2]])
def test_top_k_of_constant_scores_tests_nothing(golden, offsets):
    (output,) = compare([(golden + offsets).astype(golden.dtype)], [golden], top_k=1).outputs

    assert not output.matches
    assert "constant" in output.problem


def test_top_k_judges_a_level_row_by_its_values():
    golden = [f32([[3, 2, 1], [0, 0, 0]])]

    assert compare([f32([[9, 2, 1], [0, 0, 0]])], golden, top_k=1).matches
    assert not compare([f32([[3, 2, 1], [0, 5, 0]])], golden, top_k=1).matches


def test_a_large_tensor_takes_little_memory_and_keeps_its_places():
    expected = np.ones((40, 100_000), f32)
    actual = expected.copy()
    actual[3, 5], actual[31, 99_999], actual[39, 0] = 1.5, 4, 1 + 2**-20
    tracemalloc.start()
    (found,) = compare([actual], [expected]).outputs
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.count, found.first, found.largest_at, found.largest_error) == (2, [3, 5], [31, 99_999], 3)
    counts = {label: count for label, count in found.histogram.items() if count}
    assert counts == {"0": expected.size - 3, "<=1e-06": 1, "<=1": 1, ">1": 1}
    assert peak < expected.nbytes / 2
