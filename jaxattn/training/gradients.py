"""The loss and gradients of a batch, whole or in shards."""

from dataclasses import replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.lax import optimization_barrier as apart
from jaxtyping import Array, Float

from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.probes.behaviour import answer_logits, example_losses
from jaxattn.tasks import Task
from jaxattn.training.devices import BATCH_AXIS


def mean_loss(params: dict[str, Any], model: Model, task: Task, batch: Example) -> Float[Array, ""]:
    return example_losses(task, answer_logits(model.with_params(params), batch), batch).mean()


def loss_and_gradients(
    model: Model, task: Task, batch: Example, shards: int, span: int
) -> tuple[Float[Array, ""], dict[str, Any]]:
    """Each of `span` devices takes its share of the shards, one after another.

    The shards are averaged in one order however many devices there are. Barriers and one flat
    vector keep XLA from fusing a shard with its surroundings, which differ with that number.
    """
    if shards == 1:
        return jax.value_and_grad(mean_loss)(model.params, model, task, batch)
    assert model.dropout_key is not None

    def of_shard(shard: tuple[Example, Array]) -> Float[Array, " flat"]:
        params, (examples, key) = apart((model.params, shard))
        own = replace(model, dropout_key=key)
        return apart(ravel_pytree(jax.value_and_grad(mean_loss)(params, own, task, examples))[0])

    parts = jax.tree.map(lambda array: array.reshape(shards, -1, *array.shape[1:]), batch)
    work = parts, jax.random.split(model.dropout_key, shards)
    if span > 1:
        device = jax.lax.axis_index(BATCH_AXIS)
        work = jax.tree.map(lambda array: array.reshape(span, -1, *array.shape[1:])[device], work)
    results = jax.lax.map(of_shard, work)
    if span > 1:
        results = jax.lax.all_gather(results, BATCH_AXIS, tiled=True)
    _, unravel = ravel_pytree((jnp.zeros(()), model.params))
    return apart(unravel(reduce(jnp.add, apart(results)) / shards))
