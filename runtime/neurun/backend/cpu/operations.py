"""The scalar operations that exist only inside this backend."""

from __future__ import annotations

from neurun.ir.operations import Operation


class CpuOp:
    CHOOSE = Operation()  # Among the node's 16 floats, by the lowest bits of an int32.
    COPYSIGN = Operation()
    FMA_TOWARD_ZERO = Operation()
    FRACTION = Operation()  # x - floor(x)
    LDEXP = Operation()  # x * 2 ** y
    ROUNDING_SHIFT_LEFT = Operation()  # By a negative count, to the right and halves upward.
    RECTIFY = Operation()  # max(x, 0), but -0 becomes 0.
    NEAREST_INTEGER = Operation()  # Halves to even.
    NEAR_ANGLE = Operation()  # See `angles`.
    SATURATE = Operation()  # Adds the node's value or a second operand to an int32, and narrows to a byte.
    SHIFT_AND_SATURATE = Operation()  # See `neon`.
    FLIP, SHIFTED = Operation(), Operation()  # See `signs`.
    ATTENDED = Operation()  # See `FusedAttention`.
    PREDICATED, GATED = Operation(), Operation()  # See the backend's `primitives`.
