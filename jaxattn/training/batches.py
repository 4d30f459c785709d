"""Random streams, and the batches that they draw: pure functions of a seed and a step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxattn.examples import Example
from jaxattn.model import Signature
from jaxattn.randomness import seeded_key
from jaxattn.tasks import Task
from jaxattn.training.config import Config

# Separate streams, so that equal seeds do not give equal random numbers.
INIT, TRAIN, EVALUATE, DROPOUT = range(4)


def stream_key(stream: int, seed: Any) -> Array:
    return jax.random.fold_in(seeded_key(seed), stream)


def signature_of(task: Task) -> Signature:
    trained, held_out = (
        jax.eval_shape(partial(task.batch, size=1, held_out=held_out), jax.random.key(0)).tokens
        for held_out in (False, True)
    )
    sizes = len(task.vocabulary), len(task.outputs)
    return Signature(*sizes, trained.shape[1:], task.relation, held_out.shape[1])


def training_batch(config: Config, step: Int[Array, ""]) -> Example:
    """The batch of the update that leads to `step`: a pure function of the data seed and step."""
    task, size = config.task, config.train.batch

    def draw(seed: Array, step: Array) -> Example:
        return task.batch(jax.random.fold_in(stream_key(TRAIN, seed), step), size)

    return _once_for_equal_seeds(draw)(config.data_seed, 1 if config.train.fixed_batch else step)


def _once_for_equal_seeds(draw: Callable[[Array, Array], Example]) -> Callable:
    """Under vmap, lanes that all have one seed, as in a sweep over bases, share a single draw."""
    shared = jax.custom_batching.custom_vmap(draw)

    @shared.def_vmap
    def by_lane(lanes: int, is_mapped: list[bool], seeds: Array, steps: Array) -> tuple:
        each = jax.vmap(draw, [0 if mapped else None for mapped in is_mapped])

        def once(seeds: Array, step: Array) -> Example:
            return jax.tree.map(lambda one: jax.lax.broadcast(one, [lanes]), draw(seeds[0], step))

        if lanes > 1 and not is_mapped[1]:
            batches = jax.lax.cond(jnp.all(seeds == seeds[0]), once, each, seeds, steps)
        else:
            batches = each(seeds, steps)
        return batches, jax.tree.map(lambda _: True, batches)

    return shared


def evaluation_batch(config: Config) -> Example:
    key = stream_key(EVALUATE, config.evaluate.seed)
    return config.task.batch(key, config.evaluate.examples, held_out=True)
