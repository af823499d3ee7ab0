"""Turns a float32 model into a quantised one, of a stated quality if asked."""

from neurun.quantization.convert import Quantized, quantize
from neurun.quantization.report import OutputError, quantization_error
from neurun.quantization.saving import quantized_path
from neurun.quantization.schemes import SCHEMES

__all__ = ["SCHEMES", "OutputError", "Quantized", "quantization_error", "quantize", "quantized_path"]
