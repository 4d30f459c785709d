"""Probes that know how the built-in transformer is wired: edges, the lens and heads' weights."""

from jaxattn.probes.circuits.edges import AblateEdges, Circuit, Edges
from jaxattn.probes.circuits.head_weights import HeadWeights
from jaxattn.probes.circuits.lens import LogitLens

__all__ = ["AblateEdges", "Circuit", "Edges", "HeadWeights", "LogitLens"]
