"""The built-in position encodings, and the `Encoding` class from which your own derive."""

from jaxattn.positions.absolute import APE, Sinusoidal
from jaxattn.positions.biases import T5, ALiBi
from jaxattn.positions.contract import Encoding, Geometry, NoEncoding
from jaxattn.positions.relations import Pairs, Relation
from jaxattn.positions.relative import IPE, LBPE, RPE
from jaxattn.positions.rotary import RoPE

__all__ = [
    "APE",
    "IPE",
    "LBPE",
    "RPE",
    "T5",
    "ALiBi",
    "Encoding",
    "Geometry",
    "NoEncoding",
    "Pairs",
    "Relation",
    "RoPE",
    "Sinusoidal",
]
