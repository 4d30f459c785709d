"""A conformance suite for each contract, so that a slip in own code is an error and not a curve."""

from jaxattn.conformance.networks import check_architecture, check_encoding, check_probe
from jaxattn.conformance.objectives import check_optimizer, check_penalty, check_schedule

__all__ = [
    "check_architecture",
    "check_encoding",
    "check_optimizer",
    "check_penalty",
    "check_probe",
    "check_schedule",
]
