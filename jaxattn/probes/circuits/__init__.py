"""Probes that know how the built-in transformer is wired: edges, the lens and heads' weights."""

from jaxattn.probes.circuits.ablation import AblateEdges
from jaxattn.probes.circuits.edges import Edges
from jaxattn.probes.circuits.head_weights import HeadWeights
from jaxattn.probes.circuits.lens import LogitLens
from jaxattn.probes.circuits.search import Circuit

__all__ = ["AblateEdges", "Circuit", "Edges", "HeadWeights", "LogitLens"]
