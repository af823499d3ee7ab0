"""Control flow, state, signatures and detection in exported code, against a session."""

import numpy as np
import pytest

from neurun import Session
from neurun.export import ExportedModel
from neurun.export.program import all_steps
from neurun.ir.graph import Model
from neurun.ir.tensor import BOOL, F32, I32
from tests.executor.test_in_place import cache_model, step
from tests.ops.vision.test_detection import detector
from tests.support.commands import op
from tests.support.exports import Library, run_exported
from tests.support.long_models import lstm
from tests.support.models import Builder, assert_same, random_inputs, run_reference, single_op_model, tensor


def check_runs(model, runs, folder, kinds=()):
    """Each list of inputs in turn, and again after a reset."""
    library = Library(exported := ExportedModel(model, threads=2), folder)
    assert {step.kind for step in all_steps(exported.program.entries[0].compiled.plan)} >= set(kinds)
    context = library.call("create", 2)
    with Session(model, threads=2) as session:
        for _ in range(2):
            for inputs in runs:
                assert_same(library.run(context, inputs), session.run(inputs))
            library.call("reset", context)
            session.reset()
    library.call("destroy", context)


def nested_control(size):
    """while count > 0: a, b = b, (a + kept if count is odd else a); row count % 8 of cache = a[:4]"""
    shapes = [((), I32), ((size,), F32), ((size,), F32), ((size,), F32), ((8, 4), F32)]
    main, condition, body, odd, even = builders = [Builder() for _ in range(5)]
    starts, tested, (count, a, b, kept, cache) = (
        [each.input(*shape) for shape in shapes] for each in builders[:3]
    )
    added, passed = ([each.input((size,)) for _ in range(2)] for each in (odd, even))
    is_odd = body.add(op("EQUAL"), body.add(op("FLOOR_MOD"), count, np.int32(2)), np.int32(1), output=BOOL)
    choice = op("IF", then_subgraph_index=3, else_subgraph_index=4)
    chosen = body.add(choice, is_odd, a, kept, output=tensor((size,)), infer=False)
    row = body.add(op("RESHAPE"), body.add(op("SLICE"), a, np.int32([0]), np.int32([4])), np.int32([1, 4]))
    place = body.add(op("MUL"), body.add(op("FLOOR_MOD"), count, np.int32(8)), np.int32([1, 0]))
    updated = body.add(op("DYNAMIC_UPDATE_SLICE"), cache, row, place)
    loop = op("WHILE", cond_subgraph_index=1, body_subgraph_index=2)
    ends = main.add(loop, *starts, outputs=[tensor(*shape) for shape in shapes], infer=False)
    return Model(
        [
            main.graph(*ends, starts[1], ends[2]),
            condition.graph(condition.add(op("GREATER"), tested[0], np.int32(0), output=BOOL)),
            body.graph(body.add(op("SUB"), count, np.int32(1)), b, chosen, kept, updated),
            odd.graph(odd.add(op("ADD"), *added)),
            even.graph(passed[0]),
        ]
    )


@pytest.mark.parametrize("size", [5, 40_000])
def test_a_loop_swaps_branches_and_updates_its_values(size, tmp_path):
    model, rng = nested_control(size), np.random.default_rng(0)
    runs = [[np.array(count, I32), *random_inputs(model, rng)[1:]] for count in (0, 1, 2, 11)]
    check_runs(model, runs, tmp_path, ["loop", "branch"])


def test_control_flow_runs_on_32_bit_arm(tmp_path):
    model = nested_control(5)
    inputs = [np.array(11, I32), *random_inputs(model, np.random.default_rng(0))[1:]]
    assert_same(
        run_exported(ExportedModel(model, target="cortex-a15"), inputs, tmp_path), Session(model).run(inputs)
    )


def test_variable_tensors_carry_from_run_to_run(tmp_path):
    model, rng = lstm(3), np.random.default_rng(0)
    check_runs(model, [random_inputs(model, rng) for _ in range(3)], tmp_path)


def test_variables_that_trade_values(tmp_path):
    b = Builder()
    handles = [
        b.add(op("VAR_HANDLE", shared_name=n), output=tensor((), I32, storage="resource"), infer=False)
        for n in "abc"
    ]
    first, second, third = (
        b.add(op("READ_VARIABLE"), each, output=tensor((3,)), infer=False) for each in handles
    )
    for handle, value in zip(handles, (b.add(op("ADD"), third, b.input((3,))), first, second), strict=True):
        b.add(op("ASSIGN_VARIABLE"), handle, value, outputs=0, infer=False)
    check_runs(b.model(first, second, third), [[np.full(3, 10.0**n, F32)] for n in range(5)], tmp_path)


def test_signatures_share_caches_that_are_updated_in_place(tmp_path):
    library = Library(exported := ExportedModel(cache_model(), carry=True), tmp_path)
    assert [entry.signature for entry in exported.program.entries] == ["many", "one", "keys"]
    context, other = library.call("create", 1), library.call("create", 1)

    def row(signature, *arguments, model=context):
        return library.run(model, step(*arguments, rows=1 if signature else 3).values(), signature)[0][0]

    for _ in range(2):
        assert [row(0, 1, 0, 5), row(1, 2, 3, 1), row(2, 3, 4, 3), row(1, 4, 0, 4), row(0, 5, 10, 0)] == [
            0,
            1,
            2,
            3,
            4,
        ]
        assert row(1, 9, 100, 0, model=other) == 0
        library.call("reset", context)
    assert library.call("run_signature", context, 3, 0, 0) == 1


def test_an_index_out_of_range_names_its_operator(tmp_path):
    b = Builder()
    model = b.model(b.add(op("GATHER"), b.add(op("EXP"), b.input((4,))), b.input((2,), I32)))
    library = Library(ExportedModel(model), tmp_path)
    context = library.call("create", 1)
    library.run(context, [np.zeros(4), [0, 4]], status=-2)
    assert library.run(context, [np.zeros(4), [0, 3]])[0].tolist() == [1, 1]


DETECTORS = [
    {},
    {"background": 0, "max_classes_per_detection": 2},
    {"max_classes_per_detection": 5, "quantised": True},
    {"max_detections": 60, "nms_iou_threshold": 0.7},
    {"nms_score_threshold": 2.5, "max_detections": 60},
    {"use_regular_nms": True, "max_detections": 20},
    {"use_regular_nms": True, "quantised": True},
    {"use_regular_nms": True, "detections_per_class": 1, "max_classes_per_detection": 2},
]


@pytest.mark.parametrize("options", DETECTORS)
def test_detection_equals_reference(options, tmp_path):
    operator, codes, scores, anchors = detector(400, **{"nms_score_threshold": 0.1} | options)
    codes.shape, scores.shape = (2, *codes.shape[1:]), (2, *scores.shape[1:])
    model, rng = (
        single_op_model(operator, codes, scores, anchors, outputs=[F32] * 4),
        np.random.default_rng(0),
    )
    library = Library(ExportedModel(model), tmp_path)
    context = library.call("create", 1)
    for spoilers in ([], [], [np.nan, np.inf, -np.inf, 1e30]):
        inputs = random_inputs(model, rng)
        for array in inputs if spoilers and inputs[0].dtype == F32 else ():
            array.flat[rng.integers(0, array.size, 40)] = spoilers * 10
        expected = run_reference(model, inputs)
        assert expected[3].min() > 0
        assert_same(library.run(context, inputs), expected)


@pytest.mark.parametrize("target", ["cortex-a53", "cortex-a7"])
def test_detection_on_arm(target, tmp_path):
    model = single_op_model(*detector(400, quantised=True, nms_score_threshold=0.1), outputs=[F32] * 4)
    inputs = random_inputs(model, np.random.default_rng(0))
    assert_same(
        run_exported(ExportedModel(model, target=target), inputs, tmp_path), run_reference(model, inputs)
    )
