"""Pure measurements of (model, task, examples)."""

from jaxattn.probes.attention import Induction, Patterns, PreviousToken
from jaxattn.probes.behaviour import Accuracy
from jaxattn.probes.contract import Labelled, Probe
from jaxattn.probes.scores import Scores
from jaxattn.probes.weights import WeightNorms

__all__ = [
    "Accuracy",
    "Induction",
    "Labelled",
    "Patterns",
    "PreviousToken",
    "Probe",
    "Scores",
    "WeightNorms",
]
