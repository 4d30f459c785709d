"""Pure measurements of (model, task, examples)."""

from jaxattn.probes.attention import Induction, Patterns, PreviousToken, RoleAttention
from jaxattn.probes.behaviour import Accuracy, Answer
from jaxattn.probes.circuits import AblateEdges, Circuit, Edges, HeadWeights, LogitLens
from jaxattn.probes.contract import Labelled, Probe
from jaxattn.probes.curvature import Sharpness
from jaxattn.probes.dependence import Dependence
from jaxattn.probes.geometry import Discrepancy, QueriesAndKeys
from jaxattn.probes.head_scores.plane_scores import PlaneScores
from jaxattn.probes.head_scores.scores import Scores
from jaxattn.probes.interventions import Ablate, Patch
from jaxattn.probes.labels import Labels
from jaxattn.probes.linear import LinearProbe, Subspace
from jaxattn.probes.pairs import PairSolution
from jaxattn.probes.strategies import Strategies
from jaxattn.probes.weights import WeightNorms
from jaxattn.probes.writing import Generate

__all__ = [
    "Ablate",
    "AblateEdges",
    "Accuracy",
    "Answer",
    "Circuit",
    "Dependence",
    "Discrepancy",
    "Edges",
    "Generate",
    "HeadWeights",
    "Induction",
    "Labelled",
    "Labels",
    "LinearProbe",
    "LogitLens",
    "PairSolution",
    "Patch",
    "Patterns",
    "PlaneScores",
    "PreviousToken",
    "Probe",
    "QueriesAndKeys",
    "RoleAttention",
    "Scores",
    "Sharpness",
    "Strategies",
    "Subspace",
    "WeightNorms",
]
