"""Attention, the transformer, and edits to its activations."""

from jaxattn.model.activations import Edit
from jaxattn.model.attention import Attention
from jaxattn.model.contract import Architecture, Model, Output, Signature
from jaxattn.model.pair_block import PairBlock
from jaxattn.model.transformer import Transformer

__all__ = [
    "Architecture",
    "Attention",
    "Edit",
    "Model",
    "Output",
    "PairBlock",
    "Signature",
    "Transformer",
]
