"""Tasks: samplers that run on the device, with their answers and heuristics."""

from jaxattn.tasks.binding import Binding
from jaxattn.tasks.checks import check_task
from jaxattn.tasks.contract import Task
from jaxattn.tasks.lookup import Index, PartialInduction, Retrieval
from jaxattn.tasks.multihop import Letter, Number
from jaxattn.tasks.pairs import CategoryPairs

__all__ = [
    "Binding",
    "CategoryPairs",
    "Index",
    "Letter",
    "Number",
    "PartialInduction",
    "Retrieval",
    "Task",
    "check_task",
]
