import numpy as np
import pytest

from neurun.ir.tensor import F32, I32, U8
from neurun.ops.vision import detection as ops
from tests.support.agreement import agreed, refused
from tests.support.litert import run_litert
from tests.support.models import assert_same, constant, random_inputs, run_reference, single_op_model, tensor

SCALES = {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}


@pytest.mark.parametrize("most", [0, 5, 60])
@pytest.mark.parametrize("sigma", [None, 0.0, 0.5])
@pytest.mark.parametrize("count", [40, 400])
def test_non_max_suppression(most, sigma, count):
    operands = tensor((count, 4)), tensor((count,)), most, 0.3, 0.05
    if sigma is None:
        agreed(ops.NonMaxSuppressionV4(), *operands, outputs=[I32, I32], lowers=False)
    else:
        agreed(
            ops.NonMaxSuppressionV5(), *operands, sigma, outputs=[I32, F32, I32], lowers=False, tolerance=1e-6
        )


def detector(boxes, background=1, quantised=False, **options):
    settings = {
        "max_detections": 6,
        "max_classes_per_detection": 1,
        "num_classes": 3,
        "nms_iou_threshold": 0.4,
    }
    anchors = np.random.default_rng(1).uniform(0.2, 0.6, (boxes, 4)).astype(F32)
    operands = [tensor((1, boxes, 4)), tensor((1, boxes, 3 + background)), anchors]
    if quantised:
        operands[0] = tensor((1, boxes, 4), U8, 0.02, 128)
        operands[1] = tensor((1, boxes, 3 + background), U8, 1 / 256)  # Many scores are equal.
        operands[2] = constant((anchors * 255).astype(U8), scale=1 / 255)
    return ops.DetectionPostProcess(**SCALES, **settings | options), *operands


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"background": 0},
        {"quantised": True},
        {"quantised": True, "use_regular_nms": True},
        {"max_classes_per_detection": 2},
        {"max_detections": 12, "nms_iou_threshold": 0.3},
        {"max_detections": 60, "nms_iou_threshold": 0.7},
        {"use_regular_nms": True},
        {"use_regular_nms": True, "detections_per_class": 1, "max_detections": 3},
    ],
)
def test_detection_post_process(options):
    agreed(
        *detector(400, nms_score_threshold=0.1, **options), outputs=[F32] * 4, lowers=False, tolerance=1e-6
    )


def test_rows_past_the_last_detection_are_zero():
    model = single_op_model(*detector(30, nms_score_threshold=1.6), outputs=[F32] * 4)
    inputs = random_inputs(model, np.random.default_rng(0))
    *rows, count = run_reference(model, inputs)
    *expected, expected_count = run_litert(model, inputs)
    found = int(count[0])
    assert 0 < found == expected_count[0] < 6
    assert_same([each[:, :found] for each in rows], [each[:, :found] for each in expected], 1e-6)
    assert not any(each[:, found:].any() for each in rows)


def test_refusals():
    refused("does not score 7 classes", *detector(5, num_classes=7), outputs=[F32] * 4)
    refused("must be positive", *detector(5, max_detections=0), outputs=[F32] * 4)
    refused(
        "do not pair up",
        ops.NonMaxSuppressionV4(),
        tensor((3, 4)),
        tensor((2,)),
        1,
        0.5,
        0.0,
        outputs=[I32] * 2,
    )
