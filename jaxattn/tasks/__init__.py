"""Tasks: samplers that run on the device, with their answers and heuristics."""

from jaxattn.tasks.binding import Binding
from jaxattn.tasks.checks import check_task
from jaxattn.tasks.contract import Task
from jaxattn.tasks.lookup import Index, PartialInduction, Retrieval
from jaxattn.tasks.multihop import Letter, Number

__all__ = [
    "Binding",
    "Index",
    "Letter",
    "Number",
    "PartialInduction",
    "Retrieval",
    "Task",
    "check_task",
]
