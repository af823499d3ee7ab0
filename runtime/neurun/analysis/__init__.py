"""Describes a model, finds where a backend goes wrong in it, and compares it with another."""

from neurun.analysis.comparison import LayerError, ModelComparison, OutputSnr, compare
from neurun.analysis.description import ModelSummary, Refusal, Support, describe
from neurun.analysis.findings import Fault, NonFinite, Verdict
from neurun.analysis.piece import Piece
from neurun.analysis.verification import rounding_allowances, verify

__all__ = [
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
    "describe",
    "rounding_allowances",
    "verify",
]
