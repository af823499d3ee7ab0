import re
from pathlib import Path

import numpy as np
import pytest

from neurun import ModelError, RunError, Session, UnsupportedError, nnapi
from neurun.nnapi import OperandType as T
from neurun.nnapi import Operation

PAGE = Path(__file__).parents[3] / "docs" / "nnapi.md"
SCALARS = {bool: T.BOOL, int: T.INT32, float: T.FLOAT32}


def operand(model, value):
    """A tuple is the shape of a float input, None is omitted, and anything else is a constant."""
    if isinstance(value, tuple):
        return model.add_operand(T.TENSOR_FLOAT32, value)
    if isinstance(value, np.ndarray):
        index = model.add_operand(
            T.TENSOR_INT32 if value.dtype.kind == "i" else T.TENSOR_FLOAT32, value.shape
        )
    else:
        index = model.add_operand(SCALARS.get(type(value), T.TENSOR_FLOAT32))
    model.set_operand_value(index, value)
    return index


def single(operation, *values, outputs=((),)):
    model = nnapi.Model()
    inputs, results = ([operand(model, each) for each in side] for side in (values, outputs))
    model.add_operation(operation, inputs, results)
    model.identify_inputs_and_outputs([k for k in inputs if isinstance(values[k], tuple)], results)
    model.finish()
    return model


def run(model, *inputs):
    return Session(model, backend="reference").run(list(inputs))


CONV = [(1, 4, 4, 2), np.ones((3, 1, 1, 2)), np.zeros(3), 1, 1, 1, 0]


def conv_with(position, value):
    return [*CONV[:position], value, *CONV[position + 1 :]]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (CONV[:6], r"its inputs must number 7 or 8 or 10 or 11 or 13, not 6 \(x, filter, bias, padding"),
        (conv_with(4, 1.0), r"input 4 \(stride_w\), which is operand 4 \(FLOAT32\), must be INT32"),
        (conv_with(1, np.ones((3, 1, 1, 2), int)), r"input 1 \(filter\).*must be TENSOR_FLOAT32"),
        (conv_with(1, None), r"input 1 \(filter\).*cannot be omitted"),
        (conv_with(3, 0), r"input 3 \(padding\).*must be a padding code \(1 or 2\), not 0"),
        (conv_with(5, -1), r"input 5 \(stride_h\).*must be 1 or more, not -1"),
        (conv_with(6, 4), r"input 6 \(fuse\).*must be a fuse code"),
        (conv_with(0, (1, 4, 4, 4)), "its input has 4 channels, and its filter takes 2"),
    ],
)
def test_a_wrong_operand_is_named_with_its_operation(values, message):
    with pytest.raises(ModelError, match=rf"operation 0 \(CONV_2D\): {message}"):
        single(Operation.CONV_2D, *values)


def test_outputs_are_checked():
    with pytest.raises(ModelError, match="its outputs must number 1, not 2"):
        single("RELU", (2,), outputs=[(2,), (2,)])
    with pytest.raises(ModelError, match=r"has dimensions \[3\], but the result's are \[2\]"):
        single("RELU", (2,), outputs=[(3,)])


@pytest.mark.parametrize("code", [96, 50000, "NO_SUCH"])
def test_an_unknown_operation_is_refused(code):
    with pytest.raises(UnsupportedError, match=f"{code}.* is not a supported operation"):
        single(code, (2,))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.add_operand(T.TENSOR_QUANT8_ASYMM, [2]), "needs a positive scale"),
        (lambda m: m.add_operand(T.TENSOR_QUANT8_ASYMM, [2], 0.5, 256), "zero point from 0 to 255"),
        (lambda m: m.add_operand(T.INT32, [1]), "cannot have dimensions"),
        (lambda m: m.set_operand_value(9, 1), "there is no operand 9"),
        (lambda m: m.set_operand_value(-1, 1), "there is no operand -1"),
        (lambda m: m.set_operand_value(0, [1, 2, 3]), "its value has 3 elements"),
        (lambda m: m.set_operand_value(0, b"12345"), "cannot take this value"),
        (lambda m: m.set_operand_value(2, 2**31), "cannot hold this value"),
        (lambda m: m.set_operand_value(2, 1.5), "cannot hold this value"),
        (lambda m: m.set_operand_value(1, [1, 2]), "is already"),
        (lambda m: m.set_operand_symm_per_channel_quant_params(0, 0, [1, 1]), "no scales per channel"),
        (lambda m: m.add_operation("TANH", [0], [1]), "is already"),
        (lambda m: m.identify_inputs_and_outputs([0, 0], [1]), "is already"),
        (lambda m: m.identify_inputs_and_outputs([], [0]), "not the result of an operation"),
        (lambda m: m.finish(), "identify_inputs_and_outputs"),
        (lambda m: m.to_circle(), "not finished"),
    ],
)
def test_a_refused_call_leaves_the_model_usable(call, message):
    model = nnapi.Model()
    x, y, _ = operand(model, (2,)), operand(model, (2,)), model.add_operand(T.INT32)
    model.add_operation("RELU", [x], [y])
    with pytest.raises(ModelError, match=message):
        call(model)
    model.identify_inputs_and_outputs([x], [y])
    model.finish()
    assert run(model, [-1, 2])[0].tolist() == [0, 2]
    with pytest.raises(ModelError, match="finished"):
        model.add_operand(T.INT32)


def chain(wiring, inputs):
    model = nnapi.Model()
    for _ in range(3):
        operand(model, (2,))
    for name, source, result in wiring:
        model.add_operation(name, [source], [result])
    model.identify_inputs_and_outputs(inputs, [2])
    model.finish()
    return model


def test_operations_may_be_added_in_any_order():
    assert run(chain([("RELU", 1, 2), ("NEG", 0, 1)], [0]), [-1, 2])[0].tolist() == [1, 0]


def test_a_cycle_or_an_undefined_operand_is_refused():
    with pytest.raises(ModelError, match=r"operations \[0, 1\] depend on each other"):
        chain([("RELU", 1, 2), ("NEG", 2, 1)], [0])
    with pytest.raises(ModelError, match=r"operand 1 .* is not a constant, a model input or a result"):
        chain([("RELU", 1, 2)], [0])


def test_a_constant_is_copied_and_may_be_raw_bytes():
    values = np.float32([1, 2])
    model = nnapi.Model()
    first, second, result = (operand(model, (2,)) for _ in range(3))
    model.set_operand_value(first, values)
    model.set_operand_value(second, values.tobytes())
    values[:] = 9
    model.add_operation(0, [first, second, operand(model, 0)], [result])
    model.identify_inputs_and_outputs([], [result])
    model.finish()
    assert run(model)[0].tolist() == [2, 4]


def test_an_unknown_dimension_takes_any_size():
    model = single("CONV_2D", (0, 2, 0, 0), *CONV[1:3], 1, 0, 0, 0, 1, 1, 0, True)
    for batch, size in ((1, 3), (2, 5)):
        (result,) = run(model, np.ones((batch, 2, size, size)))
        assert result.shape == (batch, 3, size, size + 1)
        assert (result[..., 0] == 0).all() and (result[..., 1:] == 2).all()


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        ("MAX_POOL_2D", [-3, -3, -4]),
        ("AVERAGE_POOL_2D", [-3, -3.5, -4.5]),
        ("L2_POOL_2D", [3, 12.5**0.5, 20.5**0.5]),
    ],
)
def test_explicit_padding_takes_no_part_in_pooling(operation, expected):
    model = single(operation, (1, 1, 3, 1), 1, 0, 0, 0, 1, 1, 2, 1, 0)
    np.testing.assert_allclose(run(model, np.reshape([-3, -4, -5], (1, 1, 3, 1)))[0].ravel(), expected, 1e-6)


def test_a_cell_may_use_the_sigmoid():
    model = single("RNN", (1, 1), np.ones((1, 1)), np.ones((1, 1)), np.zeros(1), (1, 1), 6, outputs=[(), ()])
    np.testing.assert_allclose(run(model, [[1]], [[2]]), np.full((2, 1, 1), 1 / (1 + np.exp(-3))), 1e-6)


@pytest.mark.parametrize(
    ("operation", "values", "expected"),
    [
        ("BATCH_MATMUL", [(2, 2), np.float32([[1, 2]]), False, True], [[5], [11]]),
        ("PACK", [1, (2, 2), np.zeros((2, 2))], [[[1, 2], [0, 0]], [[3, 4], [0, 0]]]),
        ("MIRROR_PAD", [(2, 2), np.int32([[0, 0], [1, 0]]), 0], [[2, 1, 2], [4, 3, 4]]),
        ("MIRROR_PAD", [(2, 2), np.int32([[0, 0], [1, 0]]), 1], [[1, 1, 2], [3, 3, 4]]),
        ("REVERSE", [(2, 2), np.int32([1])], [[2, 1], [4, 3]]),
    ],
)
def test_operations_newer_than_the_conformance_cases(operation, values, expected):
    model = single(operation, *values)
    for source in (model, model.to_circle()):
        assert run(source, [[1, 2], [3, 4]])[0].tolist() == expected


def test_a_region_operation_checks_its_boxes_and_cannot_be_saved():
    model = single("ROI_ALIGN", (1, 2, 2, 1), (1, 4), np.int32([0]), 1, 1, 1.0, 1.0, 0, 0, False)
    with pytest.raises(RunError, match=r"ROI_ALIGN.*inside the feature map"):
        run(model, np.ones((1, 2, 2, 1)), [[0, 0, 1e9, 1]])
    with pytest.raises(UnsupportedError, match="circle has no operator for ROI_ALIGN"):
        model.to_circle()


def test_the_example_in_the_docs_prints_what_it_says(tmp_path, monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(example, {})
    assert f"# {capsys.readouterr().out}" in example
    assert run(tmp_path / "conv.circle", np.ones((1, 3, 3, 1)))[0].ravel().tolist() == [0, 0, 0, 0]


def test_the_docs_list_every_operation():
    assert [
        each.name for each in Operation if not re.search(rf"\b{each} {each.name}\b", PAGE.read_text())
    ] == []
