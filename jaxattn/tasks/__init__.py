"""Tasks: samplers that run on the device, with their answers and heuristics."""

from jaxattn.tasks.binding import Binding
from jaxattn.tasks.checks import check_task
from jaxattn.tasks.contract import Task

__all__ = ["Binding", "Task", "check_task"]
