"""Attention, the transformer, and edits to its activations."""

from jaxattn.model.attention import Attention, add_positions
from jaxattn.model.attention_functions import AttentionFunction
from jaxattn.model.contract import Architecture, Params, Signature
from jaxattn.model.edits import BY_QUERY_AND_KEY, Edit
from jaxattn.model.forward import site
from jaxattn.model.model import Model, Output
from jaxattn.model.pair_block import PairBlock
from jaxattn.model.transformer import Transformer

__all__ = [
    "BY_QUERY_AND_KEY",
    "Architecture",
    "Attention",
    "AttentionFunction",
    "Edit",
    "Model",
    "Output",
    "PairBlock",
    "Params",
    "Signature",
    "Transformer",
    "add_positions",
    "site",
]
