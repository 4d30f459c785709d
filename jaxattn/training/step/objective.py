"""What training minimises, and its gradients on a batch, whole or in shards."""

from dataclasses import replace
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.lax import optimization_barrier, stop_gradient
from jaxtyping import Array, Float, Int

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Model, Params
from jaxattn.model.kernels import Kernels
from jaxattn.runtime.devices import BATCH_AXIS
from jaxattn.tasks.losses import example_losses
from jaxattn.training.config import Config

Terms = dict[str, Float[Array, ""]]
Weights = Float[Array, " batch"] | None  # Factors on the examples' losses.


def objective(
    params: Params,
    model: Model,
    config: Config,
    batch: Example,
    step: Int[Array, ""],
    weights: Weights = None,
) -> tuple[Float[Array, ""], Terms]:
    """The task's mean loss plus the weighted penalties, and each of those terms unweighted."""
    answers = batch.answer.shape[1]
    penalties = config.train.penalties
    last = None if any(penalty.reads_activations for penalty in penalties) else answers
    logits, activations = model.with_params(params)(batch, last=last)
    losses = example_losses(config.task, logits[:, -answers:], batch)
    total = losses.mean() if weights is None else jnp.mean(weights * losses)
    terms = {"train_loss": total}
    for penalty in penalties:
        acts = penalty.acts_at(step)
        # While a penalty is off, its gradient stops at its inputs. A weight of 0 is not enough:
        # 0 times NaN is NaN, and the control of a sweep over weights would diverge.
        gate = partial(jax.tree.map, lambda x, acts=acts: jnp.where(acts, x, stop_gradient(x)))
        gated = replace(model, params=gate(params), kernels=Kernels(model.kernels.precision))
        value = penalty.value(gated, gate(activations), batch, step)
        if getattr(value, "shape", None) != ():
            raise InputError(f"Penalty {penalty.name} must give one number, such as a mean.")
        terms[penalty.log_name] = value.astype(jnp.float32)
        total += jnp.where(acts, penalty.weight * terms[penalty.log_name], 0)
    return total, terms


def objective_and_gradients(
    model: Model,
    config: Config,
    batch: Example,
    step: Int[Array, ""],
    span: int = 1,
    weights: Weights = None,
) -> tuple[tuple[Float[Array, ""], Terms], Params]:
    """With `train.batch_shards`, each of `span` devices takes its shards, one after another.

    The shards are averaged in one order however many devices there are. Barriers and one flat
    vector keep XLA from fusing a shard with its surroundings, which differ with that number.
    """
    differentiate = jax.value_and_grad(objective, has_aux=True)
    shards = config.train.batch_shards
    if shards == 1:
        return differentiate(model.params, model, config, batch, step, weights)
    assert model.dropout_key is not None

    def of_shard(shard: tuple[Example, Weights, Array]) -> Float[Array, " flat"]:
        params, (examples, factors, key) = optimization_barrier((model.params, shard))
        keyed = replace(model, dropout_key=key)
        found = differentiate(params, keyed, config, examples, step, factors)
        return optimization_barrier(ravel_pytree(found)[0])

    parts = jax.tree.map(
        lambda array: array.reshape(shards, -1, *array.shape[1:]), (batch, weights)
    )
    work = *parts, jax.random.split(model.dropout_key, shards)
    if span > 1:
        device = jax.lax.axis_index(BATCH_AXIS)
        work = jax.tree.map(lambda array: array.reshape(span, -1, *array.shape[1:])[device], work)
    results = jax.lax.map(of_shard, work)
    if span > 1:
        results = jax.lax.all_gather(results, BATCH_AXIS, tiled=True)
    _, unravel = ravel_pytree(((0.0, dict.fromkeys(config.train.terms, 0.0)), model.params))
    return optimization_barrier(unravel(reduce(jnp.add, optimization_barrier(results)) / shards))
