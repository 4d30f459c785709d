"""Random streams, and the batches that they draw: pure functions of a seed and a step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxattn.examples import Example
from jaxattn.model import Signature
from jaxattn.runtime.randomness import seeded_key
from jaxattn.runtime.threefry import unrolled
from jaxattn.settings import users_classes
from jaxattn.tasks import Task
from jaxattn.tasks.finite import FiniteTask, example_batch
from jaxattn.training.config import Config
from jaxattn.training.step.epochs import rows_at

# Separate streams, so that equal seeds do not give equal random numbers.
INIT, TRAIN, EVALUATE, DROPOUT, CURRICULUM, FRESH = range(6)
_FEW_MEMBERS = 4


def stream_key(stream: int, seed: Any) -> Array:
    return jax.random.fold_in(seeded_key(seed), stream)


def signature_of(task: Task) -> Signature:
    def token_shape(held_out: bool) -> tuple[int, ...]:
        draw = partial(example_batch, task, size=1, held_out=held_out)
        return jax.eval_shape(draw, jax.random.key(0)).tokens.shape[1:]

    return Signature(
        vocabulary_size=len(task.vocabulary),
        output_size=len(task.outputs),
        token_shape=token_shape(held_out=False),
        relation=task.relation,
        held_out_length=token_shape(held_out=True)[0],
        padding_token=task.padding_token,
    )


def training_data(task: Task) -> Any:
    """The arrays that the compiled step takes as an argument. An endless task has none."""
    return task.side(held_out=False) if isinstance(task, FiniteTask) else None


def training_batch(config: Config, step: Int[Array, ""], data: Any = None) -> Example:
    """The batch of the update that leads to `step`: a pure function of the data seed and step.

    Without `data`, a finite task's own arrays are compiled in.
    """
    task = config.task
    size = config.batch_size
    if isinstance(task, FiniteTask):
        data = jax.tree.map(jnp.asarray, training_data(task)) if data is None else data
        return task.take(data, training_places(config, step))

    @jax.jit  # So that it is traced once.
    def draw(seed: Array, step: Array) -> Example:
        key = seeded_key(seed) if users_classes(task) else unrolled(seeded_key(seed))
        return task.batch(jax.random.fold_in(jax.random.fold_in(key, TRAIN), step), size)

    return _once_for_equal_seeds(draw)(config.data_seed, _batch_number(config, step))


def training_places(config: Config, step: Int[Array, ""]) -> Int[Array, " batch"]:
    """Where on a finite task's training side the examples of that batch are."""
    assert isinstance(config.task, FiniteTask)
    count = config.task.count(held_out=False)
    if config.train.batch == "all":
        return jnp.arange(count)
    key = stream_key(TRAIN, config.data_seed)
    return rows_at(key, _batch_number(config, step), config.batch_size, count)


def _batch_number(config: Config, step: Int[Array, ""]) -> Int[Array, ""]:
    return jnp.ones_like(step) if config.train.fixed_batch else step


def _once_for_equal_seeds(draw: Callable[[Array, Array], Example]) -> Callable:
    """Under vmap, members that all have one seed, as in a sweep over bases, share a single draw."""
    shared = jax.custom_batching.custom_vmap(draw)

    @shared.def_vmap
    def by_member(width: int, is_mapped: list[bool], seeds: Array, steps: Array) -> tuple:
        each = jax.vmap(draw, [0 if mapped else None for mapped in is_mapped])

        def once(seeds: Array, step: Array) -> Example:
            return jax.tree.map(lambda one: jax.lax.broadcast(one, [width]), draw(seeds[0], step))

        def from_index(index: Array, earlier: Example) -> Example:
            """Give this member's batch to it and to all after it. With one seed, that is all."""
            keep = jax.vmap(jnp.where, (0, 0, None))
            is_done = jnp.arange(width) < index
            return jax.tree.map(partial(keep, is_done), earlier, draw(seeds[index], steps))

        if is_mapped[1]:
            batches = each(seeds, steps)
        elif width > _FEW_MEMBERS:
            batches = jax.lax.cond(jnp.all(seeds == seeds[0]), once, each, seeds, steps)
        else:  # This compiles the sampler once, where a branch would compile it twice.
            shapes = jax.eval_shape(draw, seeds[0], steps)
            blank = jax.tree.map(lambda one: jnp.zeros((width, *one.shape), one.dtype), shapes)
            draws = jnp.where(jnp.all(seeds == seeds[0]), 1, width)
            batches = jax.lax.fori_loop(0, draws, from_index, blank)
        return batches, jax.tree.map(lambda _: True, batches)

    return shared


def evaluation_batch(config: Config, turn: Any = 0) -> Example:
    """Each later `turn` gives as many other examples. Those of a finite task run out."""
    size = config.evaluate.examples
    if isinstance(config.task, FiniteTask):
        seed = config.evaluate.seed
        return config.task.subset(size, held_out=True, seed=seed, skip=turn * size)
    key = stream_key(EVALUATE, config.evaluate.seed)
    key = jnp.where(turn == 0, key, jax.random.fold_in(key, 2**20 + turn))
    return config.task.batch(key, size, held_out=True)
