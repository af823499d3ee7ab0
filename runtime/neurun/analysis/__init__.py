"""Describes a model, finds where a backend goes wrong in it, and compares it with another."""

from neurun.analysis.comparison import compare
from neurun.analysis.description import ModelSummary, Refusal, Support, describe
from neurun.analysis.findings import Fault, NonFinite, Verdict
from neurun.analysis.layer_errors import Disagreement, LayerError, ModelComparison, OutputSnr
from neurun.analysis.litert import compare_with_litert
from neurun.analysis.piece import Piece
from neurun.analysis.verification import rounding_allowances, verify

__all__ = [
    "Disagreement",
    "Fault",
    "LayerError",
    "ModelComparison",
    "ModelSummary",
    "NonFinite",
    "OutputSnr",
    "Piece",
    "Refusal",
    "Support",
    "Verdict",
    "compare",
    "compare_with_litert",
    "describe",
    "rounding_allowances",
    "verify",
]
