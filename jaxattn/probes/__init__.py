"""Pure measurements of (model, task, examples)."""

from jaxattn.probes.attention import Induction, Patterns, PreviousToken
from jaxattn.probes.behaviour import Accuracy
from jaxattn.probes.contract import Labelled, Probe
from jaxattn.probes.geometry import Discrepancy, QueriesAndKeys
from jaxattn.probes.scores import PlaneScores, Scores
from jaxattn.probes.weights import WeightNorms

__all__ = [
    "Accuracy",
    "Discrepancy",
    "Induction",
    "Labelled",
    "Patterns",
    "PlaneScores",
    "PreviousToken",
    "Probe",
    "QueriesAndKeys",
    "Scores",
    "WeightNorms",
]
