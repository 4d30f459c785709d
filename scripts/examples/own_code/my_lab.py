"""A task, an encoding and a probe of one's own.

Train with them: jaxattn run scripts/examples/own_code/my_sweep.yaml
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

import jaxattn
from jaxattn.positions import Pairs


class Largest(jaxattn.Task):
    """Answer with the largest digit. The shortcut is to answer 9 every time."""

    length: int = 6

    @property
    def vocabulary(self) -> Sequence[str]:
        return [*"0123456789", "?"]

    def sample(self, key: Array) -> jaxattn.Example:
        digits = jax.random.randint(key, (self.length,), 0, 10)
        return jaxattn.Example(
            tokens=jnp.append(digits, 10),
            answer=digits.max(),
            heuristics={"nine": jnp.array(9)},
        )


class Recency(jaxattn.Encoding):
    """Lower each logit in proportion to distance. Every `slope` shares one compilation."""

    slope: jaxattn.Traced[float] = 0.1

    def bias(
        self, params: dict[str, Array], queries: Array, pairs: Pairs, geometry: jaxattn.Geometry
    ) -> Array:
        return -self.slope * (pairs.query - pairs.key)[:, None]


class AttentionOnAnswer(jaxattn.Probe):
    """How much of each first-layer head's attention falls on the largest digit."""

    def measure(self, model: jaxattn.Model, task: jaxattn.Task, examples: jaxattn.Example) -> dict:
        attention = model(examples).activations["layer_0.pattern"][:, :, -1]
        is_answer = examples.tokens == examples.answer
        share = jnp.sum(attention * is_answer[:, None], axis=-1).mean(axis=0)
        return {"attention_on_answer": jaxattn.Labelled(share, ["head"])}
