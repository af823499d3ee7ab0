"""Generates text with a language model that has prefill and decode signatures."""

from neurun.generation.decoder import Decoder
from neurun.generation.generator import Generation, Generator

__all__ = ["Decoder", "Generation", "Generator"]
