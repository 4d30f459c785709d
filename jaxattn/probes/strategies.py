"""Which mixture of a task's strategies a model's answers are."""

import jax
import jax.numpy as jnp
from jax.scipy.special import rel_entr
from jaxtyping import Array, Float
from pydantic import PositiveInt

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.heuristics import SHALLOW
from jaxattn.model import Model
from jaxattn.probes.behaviour import answer_logits
from jaxattn.probes.contract import Labelled, Measurements, Probe
from jaxattn.tasks import Task
from jaxattn.tasks.checks import strategies_of

_ROUNDS = 300
_LEAST_PROBABILITY = 1e-6  # So that the divergence from a strategy that is sure stays finite.


class Strategies(Probe):
    """Find the mixture of the task's strategies that is closest to the model's own distribution.

    A strategy is a distribution over each answer, from `Task.strategies`. `uniform` is always among
    them, and each declared heuristic is one that is sure of its answer. Training records this probe
    for every task that has strategies. The results are:

    - `strategy_weight`: each strategy's weight in the mixture. The weights add up to 1.
    - `strategy_kl`: the KL divergence of the model from each strategy alone, in nats per answer.
    - `strategy_residual`: its divergence from the mixture. While that is large, the weights mean
      nothing.
    """

    name = "strategies"

    examples: PositiveInt | None = 128

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        if examples.answer.dtype.kind == "f":
            raise InputError(f"Strategies need classes, and {task.name} has real numbers.")
        logits = examples.in_batches(lambda batch: answer_logits(model, batch))
        outputs = logits.shape[-1]
        uniform = jnp.full(logits.shape, 1 / outputs)
        strategies = {"uniform": uniform} | strategies_of(task, examples)
        for name, guess in examples.heuristics.items():
            if name != SHALLOW and name not in strategies:
                sure = jax.nn.one_hot(guess, outputs)
                strategies[name] = jnp.where(guess[..., None] < 0, uniform, sure)

        # Each answer's distribution is weighted by its share, so that sums over them are means.
        mask = jnp.asarray(examples.mask)
        shares = jnp.broadcast_to((mask / mask.sum())[..., None], logits.shape).ravel()
        own = jax.nn.softmax(logits).ravel()
        table = jnp.stack([strategy.ravel() for strategy in strategies.values()])
        table = jnp.where(shares[None] > 0, jnp.maximum(table, _LEAST_PROBABILITY), 1)
        weights = _mixture_weights(shares * own, table)

        def divergence(other: Float[Array, " entry"]) -> Float[Array, ""]:
            return jnp.sum(shares * rel_entr(own, other))

        labels = {"strategy": list(strategies)}
        return {
            "strategy_weight": Labelled(weights, ["strategy"], labels),
            "strategy_kl": Labelled(jax.vmap(divergence)(table), ["strategy"], labels),
            "strategy_residual": divergence(weights @ table),
        }


def _mixture_weights(
    mass: Float[Array, " entry"], table: Float[Array, "strategy entry"]
) -> Float[Array, " strategy"]:
    """Expectation maximisation, which minimises the divergence from the mixture."""

    def improve(_: Array, weights: Float[Array, " strategy"]) -> Float[Array, " strategy"]:
        gains = jnp.sum(table * (mass / jnp.sum(weights[:, None] * table, axis=0))[None], axis=1)
        return weights * gains / jnp.sum(weights * gains)

    return jax.lax.fori_loop(0, _ROUNDS, improve, jnp.full(len(table), 1 / len(table)))
