"""Every operation: its code, its operands (in the notation of `signature`) and its translation.

A constant has the name of the circle option that it becomes, so most operations need no code of their own.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from neurun.frontend.nnapi import detection, general, images, recurrent
from neurun.frontend.nnapi.general import Translate, along_axis, direct, rescaling


class OperationSpec(NamedTuple):
    code: int
    forms: tuple[str, ...]
    translate: Translate


def _padded(before: str, after: str, implicit: str = "") -> tuple[str, str]:
    """The implicit form, and the explicit one with its left, right, top and bottom margins."""
    strides = "stride_w:p stride_h:p"
    return f"{before} {implicit} padding:c {strides} {after}", f"{before} margins:n*4 {strides} {after}"


UNARY = "x:FQ -> y:="
FLOAT_UNARY = "x:F -> y:="
SIGNED_UNARY = "x:FI -> y:="
BINARY = "x:FQI other:= -> y:="
ARITHMETIC = "x:FQI other:= fuse:a -> y:="
COMPARISON = "x:FQIB other:= -> y:B"
LOGICAL = "x:B other:B -> y:B"
REDUCTION = "x:FQIB axes:I keep_dims:b -> reduced:="
EXTREME = "x:FQI axis:I -> reduced:I"
SELECTION = "condition:B x:A otherwise:= -> y:="
BLOCKS = "x:FQ@ block_size:p | nchw:b -> y:=@"
PADDING = "x:A paddings:I | value:A -> y:="
REVERSAL = "x:A axes:I -> y:="
FILLING = "shape:I value:A -> y:A"
PRODUCT = "x:FQI other:= adj_x:b adj_y:b -> y:="
FILTERED = "x:FQ@ filter:=W bias:FI"
DILATED = "fuse:a | nchw:b | dilation:p*2 -> y:=@"
TRANSPOSED = _padded(FILTERED, "fuse:a nchw:b -> y:=@", implicit="output_shape:I")
DEPTHWISE = _padded(FILTERED, f"depth_multiplier:p {DILATED}")
POOLING = _padded("x:FQ@", "filter_width:p filter_height:p fuse:a | nchw:b -> y:=@")
RESIZING = tuple(
    f"x:FQ@ width:{kind} height:{kind} | nchw:b | align_corners:b | half_pixel_centers:b -> y:=@"
    for kind in "pf"
)
REGIONS = "x:FQ@ boxes:FU batches:I height:p width:p height_ratio:f width_ratio:f"
CLIPS = "cell_clip:f proj_clip:f"
LSTM = f"x:F operands:=?*19 fuse:r {CLIPS}"
TWO_WAY_LSTM = f"x:F operands:=?*47 fuse:r {CLIPS} merge_outputs:b time_major:b norms:=?*8 -> y:=*"
TWO_WAY_RNN = "x:F operands:=*8 auxiliary:=?*3 fuse:r time_major:b merge_outputs:b -> y:=*"
INTEGER_LSTM = (
    "x:Q weights:W?*8 peepholes:S?*3 biases:I?*4 projection:W? projection_bias:I? hidden:= cell:S "
    f"norms:S?*4 {CLIPS} gate_scales:f*4 hidden_zero_point:i hidden_scale:f -> hidden:= cell:S y:="
)
BASIC_LSTM = "x:Q weights:=*8 biases:I*4 cell:S hidden:= -> cell:S y:="
SUPPRESSION = (
    "x:FQ boxes:FU batches:I score_threshold:f limit:i kernel:n iou_threshold:f sigma:f nms_threshold:f "
    "-> scores:= boxes:FU classes:I batches:I"
)
POSTPROCESSING = (
    "x:F deltas:= anchors:= y_scale:f x_scale:f h_scale:f w_scale:f use_regular_nms:b max_detections:p "
    "max_classes_per_detection:i detections_per_class:i nms_score_threshold:f nms_iou_threshold:f "
    "background_has_label:b -> scores:= boxes:= classes:I count:I"
)
PROPOSALS = (
    "x:FQ@ deltas:=@ anchors:FS sizes:FU height_ratio:f width_ratio:f limit_before:i limit_after:i "
    "iou_threshold:f least_size:f nchw:b -> scores:= boxes:FU batches:I"
)

_ROWS: list[tuple[int, str, str | tuple[str, ...], Translate | str | None]] = [
    # A string names circle's operator, and None stands for the operator of the same name.
    (0, "ADD", ARITHMETIC, None),
    (1, "AVERAGE_POOL_2D", POOLING, images.pooling("AVERAGE_POOL_2D")),
    (2, "CONCATENATION", "x:A* axis:i -> y:=", rescaling(direct("CONCATENATION"))),
    (3, "CONV_2D", _padded(FILTERED, DILATED), images.convolution("CONV_2D")),
    (4, "DEPTHWISE_CONV_2D", DEPTHWISE, images.convolution("DEPTHWISE_CONV_2D")),
    (5, "DEPTH_TO_SPACE", BLOCKS, None),
    (6, "DEQUANTIZE", "x:QWSU -> y:F", None),
    (7, "EMBEDDING_LOOKUP", "lookups:I x:A -> y:=", direct("GATHER", "x lookups")),
    (8, "FLOOR", FLOAT_UNARY, None),
    (9, "FULLY_CONNECTED", "x:FQ weights:=W bias:FI fuse:a -> y:=", images.fully_connected),
    (10, "HASHTABLE_LOOKUP", "lookups:I keys:I x:A -> y:= hits:Q", None),
    (11, "L2_NORMALIZATION", "x:FQ | axis:i -> y:=", along_axis(general.l2_normalization)),
    (12, "L2_POOL_2D", POOLING, images.pooling("L2_POOL_2D")),
    (
        13,
        "LOCAL_RESPONSE_NORMALIZATION",
        "x:F radius:n bias:f alpha:f beta:f | axis:i -> y:=",
        along_axis(direct("LOCAL_RESPONSE_NORMALIZATION")),
    ),
    (14, "LOGISTIC", UNARY, None),
    (15, "LSH_PROJECTION", "x:F items:A weights:F? kind:p -> y:I", general.lsh_projection),
    (16, "LSTM", f"{LSTM} | norms:=?*4 -> scratch:= hidden:= cell:= y:=", recurrent.lstm),
    (17, "MAX_POOL_2D", POOLING, images.pooling("MAX_POOL_2D")),
    (18, "MUL", ARITHMETIC, None),
    (19, "RELU", UNARY, None),
    (20, "RELU1", UNARY, "RELU_N1_TO_1"),
    (21, "RELU6", UNARY, None),
    (22, "RESHAPE", "x:A shape:I -> y:=", None),
    (23, "RESIZE_BILINEAR", RESIZING, images.resize("RESIZE_BILINEAR")),
    (24, "RNN", "x:F operands:=*4 fuse:r -> state:= y:=", recurrent.rnn),
    (25, "SOFTMAX", "x:FQ beta:f | axis:i -> y:=", along_axis(direct("SOFTMAX"))),
    (26, "SPACE_TO_DEPTH", BLOCKS, None),
    (27, "SVDF", "x:F weights:=*2 bias:=? state:= rank:p fuse:r -> state:= y:=", recurrent.svdf),
    (28, "TANH", UNARY, None),
    (29, "BATCH_TO_SPACE_ND", "x:A@ block:I | nchw:b -> y:=@", images.batch_to_space),
    (30, "DIV", ARITHMETIC, general.divide),
    (31, "MEAN", "x:FQ axes:I keep_dims:k -> reduced:=", None),
    (32, "PAD", PADDING, general.pad),
    (33, "SPACE_TO_BATCH_ND", "x:A@ block:I paddings:I | nchw:b -> y:=@", None),
    (34, "SQUEEZE", "x:A | axes:I? -> y:=", general.squeeze),
    (35, "STRIDED_SLICE", "x:A bounds:I*3 begin_mask:i end_mask:i shrink_axis_mask:i -> reduced:=", None),
    (36, "SUB", ARITHMETIC, None),
    (37, "TRANSPOSE", "x:A | order:I? -> y:=", general.transpose),
    (38, "ABS", SIGNED_UNARY, None),
    (39, "ARGMAX", EXTREME, direct("ARG_MAX", output_type=2)),
    (40, "ARGMIN", EXTREME, direct("ARG_MIN", output_type=2)),
    (
        41,
        "AXIS_ALIGNED_BBOX_TRANSFORM",
        "x:FU deltas:FQ batches:I sizes:= -> y:=",
        direct(detection.AxisAlignedBboxTransform),
    ),
    (42, "BIDIRECTIONAL_SEQUENCE_LSTM", TWO_WAY_LSTM, recurrent.bidirectional_lstm),
    (43, "BIDIRECTIONAL_SEQUENCE_RNN", TWO_WAY_RNN, None),
    (44, "BOX_WITH_NMS_LIMIT", SUPPRESSION, direct(detection.BoxWithNmsLimit)),
    (45, "CAST", "x:A -> y:A", general.cast),
    (46, "CHANNEL_SHUFFLE", "x:FQ groups:p axis:i -> y:=", general.channel_shuffle),
    (47, "DETECTION_POSTPROCESSING", POSTPROCESSING, general.detection_postprocessing),
    (48, "EQUAL", COMPARISON, None),
    (49, "EXP", FLOAT_UNARY, None),
    (50, "EXPAND_DIMS", "x:A axis:I -> y:=", None),
    (51, "GATHER", "x:A axis:i indices:I -> y:=", None),
    (52, "GENERATE_PROPOSALS", PROPOSALS, direct(detection.GenerateProposals)),
    (53, "GREATER", COMPARISON, None),
    (54, "GREATER_EQUAL", COMPARISON, None),
    (
        55,
        "GROUPED_CONV_2D",
        _padded(FILTERED, "groups:p fuse:a nchw:b -> y:=@"),
        images.convolution("CONV_2D"),
    ),
    (
        56,
        "HEATMAP_MAX_KEYPOINT",
        "x:FQ@ boxes:FU nchw:b -> scores:= places:FU",
        direct(detection.HeatmapMaxKeypoint),
    ),
    (57, "INSTANCE_NORMALIZATION", "x:F@ gamma:f beta:f epsilon:f nchw:b -> y:=@", general.instance_norm),
    (58, "LESS", COMPARISON, None),
    (59, "LESS_EQUAL", COMPARISON, None),
    (60, "LOG", FLOAT_UNARY, None),
    (61, "LOGICAL_AND", LOGICAL, None),
    (62, "LOGICAL_NOT", "x:B -> y:B", None),
    (63, "LOGICAL_OR", LOGICAL, None),
    (64, "LOG_SOFTMAX", "x:FQ beta:f axis:i -> y:=", along_axis(general.log_softmax)),
    (65, "MAXIMUM", BINARY, rescaling(direct("MAXIMUM"))),
    (66, "MINIMUM", BINARY, rescaling(direct("MINIMUM"))),
    (67, "NEG", SIGNED_UNARY, None),
    (68, "NOT_EQUAL", COMPARISON, None),
    (69, "PAD_V2", PADDING, general.pad),
    (70, "POW", "x:F exponent:= -> y:=", None),
    (71, "PRELU", "x:FQ alpha:= -> y:=", None),
    (72, "QUANTIZE", "x:F -> y:QSU", None),
    (73, "QUANTIZED_16BIT_LSTM", BASIC_LSTM, recurrent.quantized_16bit_lstm),
    (74, "RANDOM_MULTINOMIAL", "x:F samples:I seeds:I -> y:I", general.multinomial),
    (75, "REDUCE_ALL", REDUCTION, None),
    (76, "REDUCE_ANY", REDUCTION, None),
    (77, "REDUCE_MAX", REDUCTION, None),
    (78, "REDUCE_MIN", REDUCTION, None),
    (79, "REDUCE_PROD", REDUCTION, None),
    (80, "REDUCE_SUM", REDUCTION, "SUM"),
    (
        81,
        "ROI_ALIGN",
        f"{REGIONS} height_samples:n width_samples:n nchw:b -> y:=@",
        direct(detection.RoiAlign),
    ),
    (82, "ROI_POOLING", f"{REGIONS} nchw:b -> y:=@", direct(detection.RoiPooling)),
    (83, "RSQRT", UNARY, None),
    (84, "SELECT", SELECTION, rescaling(direct("SELECT"))),
    (85, "SIN", FLOAT_UNARY, None),
    (86, "SLICE", "x:A begin:I size:I -> y:=", None),
    (87, "SPLIT", "x:A axis:I num_splits:p -> y:=*", direct("SPLIT", "axis x")),
    (88, "SQRT", FLOAT_UNARY, None),
    (89, "TILE", "x:A multiples:I -> y:=", None),
    (90, "TOPK_V2", "x:FQI k:I -> values:= indices:I", None),
    (91, "TRANSPOSE_CONV_2D", TRANSPOSED, images.transposed_convolution),
    (92, "UNIDIRECTIONAL_SEQUENCE_LSTM", f"{LSTM} time_major:b | norms:=?*4 -> y:= | hidden:= cell:=", None),
    (93, "UNIDIRECTIONAL_SEQUENCE_RNN", "x:F operands:=*4 fuse:r time_major:k -> y:= | state:=", None),
    (94, "RESIZE_NEAREST_NEIGHBOR", RESIZING, images.resize("RESIZE_NEAREST_NEIGHBOR")),
    (95, "QUANTIZED_LSTM", INTEGER_LSTM, recurrent.quantized_lstm),
    (98, "ELU", "x:F alpha:f -> y:=", general.elu),
    (99, "HARD_SWISH", UNARY, None),
    (100, "FILL", FILLING, None),
    (101, "RANK", "x:A -> y:I", None),
    (102, "BATCH_MATMUL", PRODUCT, None),
    (103, "PACK", "axis:i x:A* -> y:=", general.pack),
    (104, "MIRROR_PAD", "x:A paddings:I mode:m -> y:=", None),
    (105, "REVERSE", REVERSAL, "REVERSE_V2"),
    (50006, "SQUARED_DIFFERENCE_EX", BINARY, "SQUARED_DIFFERENCE"),
    (
        50010,
        "TRANSPOSE_CONV_EX",
        "output_shape:I filter:FQW x:FQ padding:c stride_w:p stride_h:p -> y:=",
        images.transposed_convolution,
    ),
    (50013, "PACK_EX", "x:A* count:p axis:i -> y:=", general.pack),
    (50014, "UNPACK_EX", "x:A num:p axis:i -> y:=*", "UNPACK"),
    (50023, "ONE_HOT_EX", "indices:I depth:I x:A off:= axis:i -> y:A", "ONE_HOT"),
    (50026, "SHAPE_EX", "x:A -> y:I", direct("SHAPE", out_type=2)),
    (50027, "ROUND_EX", FLOAT_UNARY, "ROUND"),
    (50028, "REVERSE_EX", REVERSAL, "REVERSE_V2"),
    (50029, "FILL_EX", FILLING, "FILL"),
    (50030, "SELECT_V2_EX", SELECTION, rescaling(direct("SELECT_V2"))),
    (50031, "ZEROS_LIKE_EX", "x:A -> y:=", "ZEROS_LIKE"),
    (50032, "COS_EX", FLOAT_UNARY, "COS"),
    (50033, "RANGE_EX", "x:A limit:= delta:= -> y:FI", "RANGE"),
    (
        50034,
        "FUSED_BATCH_NORM_V3_EX",
        "x:F moments:=*4 is_training:b layout:QI epsilon:f -> y:=",
        general.batch_norm,
    ),
    (50035, "BATCH_MATMUL_EX", PRODUCT, "BATCH_MATMUL"),
    (50036, "MATRIX_BAND_PART_EX", "x:A lower:I upper:I -> y:=", "MatrixBandPart"),
    (50037, "EINSUM_EX", "x:F* equation:Q -> y:=", general.einsum),
    (50038, "BROADCAST_TO_EX", "x:A shape:I -> y:=", "BROADCAST_TO"),
    (50039, "ADDV2_EX", ARITHMETIC, "ADD"),
    (50040, "STATELESS_RANDOM_UNIFORM_EX", "shape:I seed:I -> y:F", "StatelessRandomUniform"),
    (50041, "SPLIT_V_EX", "x:A sizes:I axis:I num_splits:p -> y:=*", general.split_v),
]

SIGNATURES = {
    name: OperationSpec(
        code, (forms,) if isinstance(forms, str) else forms, how if callable(how) else direct(how or name)
    )
    for code, name, forms, how in _ROWS
}
Operation = IntEnum("Operation", {name: code for code, name, _, _ in _ROWS})  # type: ignore[misc]
