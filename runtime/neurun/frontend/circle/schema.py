"""The slots and codes of the file format. Each operator declares its own code and options."""

CIRCLE, TFLITE = b"CIR0", b"TFL3"

WEIGHTS_ONLY = "neurun_weights_only"
"""Names a metadata entry. Nothing else in the format tells such a model from a dynamic-range one."""


class ModelSlot:
    VERSION, OPERATOR_CODES, SUBGRAPHS, DESCRIPTION, BUFFERS = range(5)
    METADATA, SIGNATURE_DEFS = range(6, 8)


class MetadataSlot:
    NAME, BUFFER = range(2)


class SubGraphSlot:
    TENSORS, INPUTS, OUTPUTS, OPERATORS, NAME = range(5)
    DATA_FORMAT = 5  # circle only


class TensorSlot:
    SHAPE, TYPE, BUFFER, NAME, QUANTIZATION, IS_VARIABLE, SPARSITY, SHAPE_SIGNATURE, HAS_RANK = range(9)
    COMPRESSION_TYPE = 10  # circle only
    EXTERNAL_BUFFER = 10  # tflite only


class OperatorSlot:
    OPCODE_INDEX, INPUTS, OUTPUTS, BUILTIN_OPTIONS_TYPE, BUILTIN_OPTIONS, CUSTOM_OPTIONS = range(6)
    INTERMEDIATES, LARGE_CUSTOM_OPTIONS_OFFSET, LARGE_CUSTOM_OPTIONS_SIZE = range(8, 11)
    BUILTIN_OPTIONS2_TYPE, BUILTIN_OPTIONS2 = range(11, 13)


class OperatorCodeSlot:
    DEPRECATED_BUILTIN_CODE, CUSTOM_CODE, VERSION, BUILTIN_CODE = range(4)


class BufferSlot:
    DATA, OFFSET, SIZE = range(3)


class QuantizationParametersSlot:
    SCALE, ZERO_POINT, DETAILS_TYPE, DETAILS, QUANTIZED_DIMENSION = range(2, 7)


class BlockwiseQuantizationSlot:
    SCALES, ZERO_POINTS, BLOCK_SIZE, BLOCK_SHAPE = range(4)


class SparsityParametersSlot:
    TRAVERSAL_ORDER, BLOCK_MAP, DIM_METADATA = range(3)


class DimensionMetadataSlot:
    FORMAT, DENSE_SIZE, ARRAY_SEGMENTS_TYPE, ARRAY_SEGMENTS, ARRAY_INDICES_TYPE, ARRAY_INDICES = range(6)


class SignatureDefSlot:
    INPUTS, OUTPUTS, SIGNATURE_KEY = range(3)
    SUBGRAPH_INDEX = 4


class TensorMapSlot:
    NAME, TENSOR_INDEX = range(2)


CUSTOM_QUANTIZATION_TAG = 1
BLOCKWISE_TAG = {CIRCLE: 3, TFLITE: 2}
SPARSE_INDEX_TYPES = {1: "int32", 2: "uint16", 3: "uint8"}

_SHARED_TYPES = """float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128
    uint64 resource variant uint32 uint16 int4 bfloat16 int2"""
_TFLITE_TYPES = "uint4 float8_e4m3fn float8_e5m2"
_CIRCLE_TYPES = "mxint8 mxfp4 ggml_q8_1 ggml_q8_0 ggml_q4_1 ggml_q4_0 uint4"
TYPE_NAMES = dict(enumerate(f"{_SHARED_TYPES} {_TFLITE_TYPES}".split()))
TYPE_NAMES |= enumerate(_CIRCLE_TYPES.split(), -7)

_STABLEHLO = """LOGISTIC ADD DIVIDE MULTIPLY MAXIMUM RESHAPE CLAMP CONCATENATE BROADCAST_IN_DIM CONVOLUTION
    SLICE CUSTOM_CALL REDUCE ABS AND COSINE EXPONENTIAL FLOOR LOG MINIMUM NEGATE OR POWER REMAINDER RSQRT
    SELECT SUBTRACT TANH SCATTER COMPARE CONVERT DYNAMIC_SLICE DYNAMIC_UPDATE_SLICE PAD IOTA DOT_GENERAL
    REDUCE_WINDOW SORT WHILE GATHER TRANSPOSE"""
RARE_BUILTINS = {code: f"STABLEHLO_{name}" for code, name in enumerate(_STABLEHLO.split(), 162)} | {
    -8: "RUN_MODEL",
    -4: "BCQ_GATHER",
    -3: "BCQ_FULLY_CONNECTED",
    29: "CONCAT_EMBEDDINGS",  # No runtime has a kernel for it, and its meaning is not published.
    51: "DELEGATE",
    127: "PLACEHOLDER_FOR_GREATER_OP_CODES",
    204: "STABLEHLO_RNG_BIT_GENERATOR",
    205: "REDUCE_WINDOW",
    207: "STABLEHLO_SHIFT_LEFT",
    208: "STABLEHLO_CBRT",
    209: "STABLEHLO_CASE",
}
"""Names for the error message, of the builtins that the operator table may lack."""
