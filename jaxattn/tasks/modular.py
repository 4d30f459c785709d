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
        tokens = [self.vocabulary.index(word) for word in text.partition("->")[0].split()]
        if tokens[2:] != [self.modulus] or self.modulus in tokens[:2]:
            return example
        answer = _OPERATIONS[self.operation](*tokens[:2]) % self.modulus
        return replace(example, answer=jnp.array([answer]))


@lru_cache(maxsize=4)
def _table(modulus: int, operation: str) -> TaskData:
    left, right = np.divmod(np.arange(modulus**2), modulus)
    residues = list(map(str, range(modulus)))
    arrays = {
        "tokens": np.stack([left, right, np.full_like(left, modulus)], axis=1),
        "answer": _OPERATIONS[operation](left, right) % modulus,
    }
    return TaskData.of(
        encode_arrays(arrays | {"vocabulary": [*residues, "="], "outputs": residues})
    )
