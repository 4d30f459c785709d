"""Position encodings, all behind the `Encoding` contract."""

from jaxattn.positions.absolute import APE
from jaxattn.positions.contract import Encoding, Geometry, NoEncoding, Pairs, Relation
from jaxattn.positions.relative import IPE, RPE
from jaxattn.positions.rotary import RoPE

__all__ = ["APE", "IPE", "RPE", "Encoding", "Geometry", "NoEncoding", "Pairs", "Relation", "RoPE"]
