"""Models built operand by operand, with the codes and operand orders of Android's Neural Networks API."""

from neurun.frontend.nnapi.model import NnapiModel as Model
from neurun.frontend.nnapi.operands import FuseCode, OperandType, PaddingCode
from neurun.frontend.nnapi.table import Operation

__all__ = ["FuseCode", "Model", "OperandType", "Operation", "PaddingCode"]
