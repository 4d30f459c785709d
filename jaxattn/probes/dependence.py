"""Which positions a model's answers depend on."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from pydantic import PositiveInt

from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.probes.behaviour import answer_logits
from jaxattn.probes.contract import Labelled, Measurements, Probe
from jaxattn.probes.sites import unpadded
from jaxattn.tasks import Task


class Dependence(Probe):
    """Take one position's token from the next example, and count the answers that change.

    `dependence` is that share of the examples, for each position. It needs no wrong answers, so it
    also shows a shortcut that is always right. Its baseline is `dependence_possible`: the share in
    which the token changes at all. Padding is left out.

    Attributes:
        positions: How many positions are tried, from the first.
    """

    name = "dependence"

    examples: PositiveInt | None = 256
    positions: PositiveInt = 64

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        def answers(batch: Example) -> Int[Array, "batch answer"]:
            return batch.in_batches(lambda part: answer_logits(model, part).argmax(axis=-1))

        tokens = jnp.asarray(examples.tokens)
        donors = jnp.roll(tokens, -1, axis=0)
        is_real = unpadded(model, examples)
        counts = is_real & jnp.roll(is_real, -1, axis=0)
        before = answers(examples)

        def at(position: Int[Array, ""]) -> tuple[Float[Array, ""], Float[Array, ""]]:
            changed = tokens.at[:, position].set(donors[:, position])
            after = answers(replace(examples, tokens=changed))
            has_moved = ((after != before) & jnp.asarray(examples.mask)).any(axis=1)
            is_new = (changed != tokens).reshape(len(tokens), -1).any(axis=1)
            within = counts[:, position]
            return has_moved.mean(where=within), is_new.mean(where=within)

        moved, possible = jax.lax.map(at, jnp.arange(min(self.positions, tokens.shape[1])))
        return {
            "dependence": Labelled(moved, ["position"]),
            "dependence_possible": Labelled(possible, ["position"]),
        }
