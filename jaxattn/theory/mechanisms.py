"""The multi-hop mechanisms: rounds of one sharp plane of attention, each rounded to a token.

The rounding is no layer of a transformer, so these are plain functions over its attention kernel.
Once a chain is resolved, further rounds change nothing: they are the paper's reflexive layers.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxattn.errors import InputError
from jaxattn.positions import Geometry, RoPE
from jaxattn.tasks import Letter, Number
from jaxattn.theory.checks import require_angle, require_task

INDEX_ANGLE = 0.8
RETRIEVAL_ANGLE = 0.0027
_SHARPNESS = 1e6


def plane_logits(
    query_phases: Float[Array, "batch length"],
    key_phases: Float[Array, "batch length"],
    angle: float,
) -> Float[Array, "batch 1 length length"]:
    """Compute `cos(query_phase - key_phase + (n - j) angle)` for each query n and key j."""
    length = query_phases.shape[1]
    rope = RoPE(angles=(angle,))
    geometry = Geometry(width=2, heads=1, query_key_width=2, length=length)

    def rotated(phases: Array) -> Array:
        unit_vectors = jnp.stack([jnp.cos(phases), jnp.sin(phases)], axis=-1)
        return rope.rotate(unit_vectors[:, :, None], jnp.arange(length), geometry)

    queries = rotated(query_phases)
    keys = rotated(key_phases)
    return jnp.einsum("bqhf,bkhf->bhqk", queries, keys, precision="highest")


def _sharp_attention(
    logits: Float[Array, "batch 1 length length"], values: Float[Array, "batch length kind"]
) -> Float[Array, "batch length kind"]:
    """Average the values under causal attention that is sharp enough to pick the top key."""
    causal = jnp.tri(values.shape[1], dtype=bool)[None]
    pattern = jax.nn.softmax(_SHARPNESS * logits[:, 0], where=causal)
    return jnp.matmul(pattern, values, precision="highest")


def _require_batch(tokens: Any, *parts: int) -> None:
    shape = tokens.shape if isinstance(tokens, jax.Array | np.ndarray) else None
    if shape is None or len(shape) < 2 or shape[2:] != parts or not shape[1]:
        axes = ", ".join(["batch", "length", *map(str, parts)])
        given = type(tokens).__name__ if shape is None else shape
        raise InputError(
            f"tokens must be an array of shape ({axes}), such as task.batch(key, 8).tokens, "
            f"not {given}."
        )


def solve_number(
    task: Number, tokens: Int[Array, "batch length"], angle: float = INDEX_ANGLE
) -> Int[Array, " batch"]:
    """Solve the Number task with the positional mechanism of Urrutia et al. (arXiv 2605.31558).

    There is one round of sharp attention in a single RoPE plane for each of `task.hops`. An offset
    k at position n gives the key at j the logit `cos((n - j - k) angle)`, and so attends k places
    back. If it finds a letter there, it becomes that letter. Each round ends by rounding to a
    token, which no transformer layer does, so this is a function and not a `Model`.

    Args:
        task: The `Number` task from which the tokens come.
        tokens: A batch of inputs, such as `task.batch(key, 8).tokens`.
        angle: The plane's angle, in radians per token.

    Returns:
        The token that each example's query has become. If that is a letter, it is also the index of
        the answer in `task.outputs`.
    """
    require_task(task, Number)
    _require_batch(tokens)
    require_angle(angle)
    kinds = len(task.vocabulary)
    for _ in range(task.hops):
        offsets = jnp.maximum(tokens - task.letters + 1, 0)
        logits = plane_logits(-angle * offsets, jnp.zeros(tokens.shape), angle)
        letters = jax.nn.one_hot(jnp.where(offsets == 0, tokens, -1), kinds)
        residual = jax.nn.one_hot(tokens, kinds) + 2 * _sharp_attention(logits, letters)
        tokens = jnp.argmax(residual, axis=-1)
    return tokens[:, -1]


def solve_letter(
    task: Letter, tokens: Int[Array, "batch length *part"], angle: float = RETRIEVAL_ANGLE
) -> Int[Array, " batch"]:
    """Solve the Letter task with the symbolic mechanism of Urrutia et al. (arXiv 2605.31558).

    There is one round of sharp attention in a single RoPE plane for each of `task.hops`. The
    letters lie w = 2 pi / letters apart on a circle. A pointer to the letter c at position n gives
    the key at j the logit `cos((left_j - c) w + (n - j) angle)`, and so attends to the token whose
    left letter is c. It then becomes that token. Each round ends by rounding to a token, which no
    transformer layer does, so this is a function and not a `Model`.

    Args:
        task: The `Letter` task from which the tokens come.
        tokens: A batch of inputs, such as `task.batch(key, 8).tokens`.
        angle: The plane's angle in radians per token, from 0 to below w / (2 length).

    Returns:
        Each example's answer as an index into `task.outputs`, or -1 if no target was reached.
    """
    require_task(task, Letter)
    parts = () if task.tokens == "atomic" else (2,)
    _require_batch(tokens, *parts)
    require_angle(angle)
    spacing = 2 * np.pi / task.letters
    rights = task.letters + task.integers
    max_angle = spacing / (2 * tokens.shape[1])
    if not 0 <= angle < max_angle:
        raise InputError(
            f"At this length the mechanism needs an angle from 0 to below {max_angle:.3g}."
        )
    left, right = task._to_pairs(jnp.asarray(tokens))
    for _ in range(task.hops):
        query_letter = jnp.where(right < task.letters, right, left)
        logits = plane_logits(-spacing * query_letter, -spacing * left, angle)
        values = jax.nn.one_hot(left * rights + right, task.letters * rights)
        attended = jnp.argmax(_sharp_attention(logits, values), axis=-1)
        left, right = jnp.divmod(attended, rights)
    is_target = right >= task.letters
    answers = left * task.integers + right - task.letters
    return jnp.where(is_target, answers, -1)[:, -1]
