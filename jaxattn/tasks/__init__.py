"""The built-in tasks, and the `Task` class from which your own derive.

A task draws examples as a pure JAX function of a random key, so its data is made on the device.
`Dataset` and `Text` hold your own data instead.
"""

from jaxattn.tasks.binding import Binding
from jaxattn.tasks.checks import check_task
from jaxattn.tasks.contract import Task
from jaxattn.tasks.dataset import Dataset
from jaxattn.tasks.digits.arithmetic import (
    Addition,
    Division,
    Multiplication,
    Parity,
    ParityControl,
)
from jaxattn.tasks.digits.strings import Copy, Reverse, SelectFirst, SelectLast, SelectMiddle, Shift
from jaxattn.tasks.lookup import Index, PartialInduction, Retrieval
from jaxattn.tasks.markov import Markov
from jaxattn.tasks.modular import Modular
from jaxattn.tasks.multihop import Letter, Number
from jaxattn.tasks.pairs import CategoryPairs
from jaxattn.tasks.recall import Recall
from jaxattn.tasks.text import Text
from jaxattn.tasks.window_sum import WindowSum

__all__ = [
    "Addition",
    "Binding",
    "CategoryPairs",
    "Copy",
    "Dataset",
    "Division",
    "Index",
    "Letter",
    "Markov",
    "Modular",
    "Multiplication",
    "Number",
    "Parity",
    "ParityControl",
    "PartialInduction",
    "Recall",
    "Retrieval",
    "Reverse",
    "SelectFirst",
    "SelectLast",
    "SelectMiddle",
    "Shift",
    "Task",
    "Text",
    "WindowSum",
    "check_task",
]
