"""Modular arithmetic on a finite table. After Power et al. (2201.02177)."""

import operator
from dataclasses import replace
from functools import lru_cache
from typing import Literal

import jax.numpy as jnp
import numpy as np
from pydantic import Field

from jaxattn.examples import Example
from jaxattn.store.task_data import TaskData
from jaxattn.tasks.data.arrays import encode_arrays
from jaxattn.tasks.tabular import TabularTask

_OPERATIONS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}


class Modular(TabularTask):
    """Given `a b =`, answer with their sum modulo a number. Part of the table is held out.

    A model first fits its share of the table, and under weight decay generalises much later. That
    is *grokking*, after Power et al. (arXiv 2201.02177) and Nanda et al. (arXiv 2301.05217).

    Attributes:
        modulus: The number of residues. The table has its square as rows.
        operation: `add`, `subtract` or `multiply`.

    Example:
        >>> from jaxattn.tasks import Modular
        >>> Modular(modulus=7).parse("5 4 =").answer.tolist()
        [2]
    """

    name = "modular"
    modulus: int = Field(default=37, ge=3, le=1024)
    operation: Literal["add", "subtract", "multiply"] = "add"
    train_share: float = Field(default=0.5, gt=0, lt=1)

    @property
    def table(self) -> TaskData:
        """Every pair of residues, with its answer."""
        return _table(self.modulus, self.operation)

    def parse(self, text: str) -> Example:
        """Read `text` such as `5 4 =`, and work out its answer."""
        example = super().parse(text)
        prompt, _, _ = text.partition("->")
        tokens = [self.vocabulary.index(word) for word in prompt.split()]
        equals_sign = self.modulus
        operands = tokens[:2]
        if tokens[2:] != [equals_sign] or equals_sign in operands:
            return example
        left, right = operands
        answer = _OPERATIONS[self.operation](left, right) % self.modulus
        return replace(example, answer=jnp.array([answer]))


@lru_cache(maxsize=4)
def _table(modulus: int, operation: str) -> TaskData:
    left, right = np.divmod(np.arange(modulus**2), modulus)
    equals_signs = np.full_like(left, modulus)
    residues = [str(residue) for residue in range(modulus)]
    arrays = {
        "tokens": np.stack([left, right, equals_signs], axis=1),
        "answer": _OPERATIONS[operation](left, right) % modulus,
        "vocabulary": [*residues, "="],
        "outputs": residues,
    }
    return TaskData.of(encode_arrays(arrays))
