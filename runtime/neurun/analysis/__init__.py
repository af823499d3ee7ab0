"""Describes a model, and finds where a backend goes wrong in it."""

from neurun.analysis.description import ModelSummary, Refusal, Support, describe
from neurun.analysis.findings import Fault, NonFinite, Verdict
from neurun.analysis.piece import Piece
from neurun.analysis.verification import rounding_allowances, verify

__all__ = [
    "Fault",
    "ModelSummary",
    "NonFinite",
    "Piece",
    "Refusal",
    "Support",
    "Verdict",
    "describe",
    "rounding_allowances",
    "verify",
]
