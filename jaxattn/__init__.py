"""A laboratory for watching attention heads learn.

The names below are the public interface, with those in `jaxattn.positions`, `jaxattn.tasks`,
`jaxattn.probes`, `jaxattn.theory`, `jaxattn.pretrained` and `jaxattn.report`. They load on first
use, so importing the package is quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxattn.analysis.accounts.explanation import Explanation as Explanation
    from jaxattn.analysis.accounts.facts import Account as Account
    from jaxattn.analysis.datasets import as_dataset as as_dataset
    from jaxattn.analysis.datasets import save as save
    from jaxattn.analysis.timeline import Phase as Phase
    from jaxattn.analysis.timeline import Shortcut as Shortcut
    from jaxattn.analysis.timeline import Timeline as Timeline
    from jaxattn.conformance import check_architecture as check_architecture
    from jaxattn.conformance import check_encoding as check_encoding
    from jaxattn.conformance import check_optimizer as check_optimizer
    from jaxattn.conformance import check_penalty as check_penalty
    from jaxattn.conformance import check_probe as check_probe
    from jaxattn.conformance import check_schedule as check_schedule
    from jaxattn.errors import InputError as InputError
    from jaxattn.errors import Interrupted as Interrupted
    from jaxattn.errors import JaxattnError as JaxattnError
    from jaxattn.errors import MismatchError as MismatchError
    from jaxattn.errors import StorageError as StorageError
    from jaxattn.examples import ABSTAIN as ABSTAIN
    from jaxattn.examples import Example as Example
    from jaxattn.model import Architecture as Architecture
    from jaxattn.model import Attention as Attention
    from jaxattn.model import AttentionFunction as AttentionFunction
    from jaxattn.model import Edit as Edit
    from jaxattn.model import Model as Model
    from jaxattn.model import Output as Output
    from jaxattn.model import PairBlock as PairBlock
    from jaxattn.model import Signature as Signature
    from jaxattn.model import Transformer as Transformer
    from jaxattn.model import add_positions as add_positions
    from jaxattn.model import site as site
    from jaxattn.positions import Encoding as Encoding
    from jaxattn.positions import Geometry as Geometry
    from jaxattn.positions import Relation as Relation
    from jaxattn.probes import Labelled as Labelled
    from jaxattn.probes import Probe as Probe
    from jaxattn.runs.checkpoints.score import score as score
    from jaxattn.runs.checkpoints.series import Checkpoints as Checkpoints
    from jaxattn.runs.checkpoints.series import open_checkpoints as open_checkpoints
    from jaxattn.runs.prepare import Estimate as Estimate
    from jaxattn.runs.run import Run as Run
    from jaxattn.runs.run import open_run as open_run
    from jaxattn.runs.submit import submit as submit
    from jaxattn.runs.train import estimate as estimate
    from jaxattn.runs.train import train as train
    from jaxattn.settings import Traced as Traced
    from jaxattn.studies import reproduce as reproduce
    from jaxattn.studies.claims import Claim as Claim
    from jaxattn.tasks import Task as Task
    from jaxattn.tasks import check_task as check_task
    from jaxattn.training.config import Config as Config
    from jaxattn.training.optimizers import Optimizer as Optimizer
    from jaxattn.training.penalties import Penalty as Penalty
    from jaxattn.training.schedules import Schedule as Schedule
    from jaxattn.training.steering import Steering as Steering

_EXPORTS = {
    "analysis.accounts.explanation": ["Explanation"],
    "analysis.accounts.facts": ["Account"],
    "analysis.datasets": ["as_dataset", "save"],
    "analysis.timeline": ["Phase", "Shortcut", "Timeline"],
    "runs.checkpoints.series": ["Checkpoints", "open_checkpoints"],
    "runs.submit": ["submit"],
    "runs.prepare": ["Estimate"],
    "runs.run": ["Run", "open_run"],
    "runs.checkpoints.score": ["score"],
    "runs.train": ["estimate", "train"],
    "conformance": [
        "check_architecture",
        "check_encoding",
        "check_optimizer",
        "check_penalty",
        "check_probe",
        "check_schedule",
    ],
    "errors": ["InputError", "Interrupted", "JaxattnError", "MismatchError", "StorageError"],
    "examples": ["ABSTAIN", "Example"],
    "model": [
        "Architecture",
        "Attention",
        "AttentionFunction",
        "Edit",
        "Model",
        "Output",
        "PairBlock",
        "Signature",
        "Transformer",
        "add_positions",
        "site",
    ],
    "positions": ["Encoding", "Geometry", "Relation"],
    "probes": ["Labelled", "Probe"],
    "settings": ["Traced"],
    "studies": ["reproduce"],
    "studies.claims": ["Claim"],
    "tasks": ["Task", "check_task"],
    "training.config": ["Config"],
    "training.optimizers": ["Optimizer"],
    "training.penalties": ["Penalty"],
    "training.schedules": ["Schedule"],
    "training.steering": ["Steering"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("positions", "pretrained", "probes", "report", "tasks", "theory"):
        return importlib.import_module(f"jaxattn.{name}")
    if name == "__version__":
        return importlib.import_module("jaxattn.version").VERSION
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxattn' has no attribute '{name}'")
    return getattr(importlib.import_module(f"jaxattn.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
