"""The curvature of the loss around a model's weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int
from pydantic import Field, PositiveInt

from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.model.kernels import Kernels
from jaxattn.probes.behaviour import answer_logits
from jaxattn.probes.contract import Measurements, Probe
from jaxattn.runtime.randomness import seeded_key
from jaxattn.tasks import Task
from jaxattn.tasks.finite import FiniteTask
from jaxattn.tasks.losses import example_losses

Vector = Float[Array, " parameter"]
_TOLERANCE = 0.01
_MOST_ROUNDS = 20


class _Estimate(NamedTuple):
    """An eigenvalue and its vector, with the norm of their residual, after so many rounds."""

    value: Float[Array, ""]
    vector: Vector
    error: Float[Array, ""]
    rounds: Int[Array, ""]


class Sharpness(Probe):
    """Measure the top eigenvalue of the Hessian of the task's loss, by the Lanczos method.

    The result is `sharpness`, and the Hessian has an eigenvalue within `sharpness_error` of it. The
    method starts again from its best vector until that error is under 1%, for at most 20 rounds.
    Weight decay and penalties are not part of the loss.

    Attributes:
        iterations: The number of products with the Hessian in a round. Each keeps a vector of all
            weights.
        on: Whose loss it is, on a finite task: the `training` examples or the `held_out` ones. Any
            other task gives its evaluation examples.
    """

    name = "sharpness"
    examples: PositiveInt | None = 1024
    iterations: int = Field(default=24, ge=2, le=1024)
    on: Literal["training", "held_out"] = "training"

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        if self.on == "training" and isinstance(task, FiniteTask):
            count = self.examples or task.count(held_out=False)
            examples = task.training_sample(count)
        weights, unravel = ravel_pytree(model.params)

        def loss(flat: Vector) -> Float[Array, ""]:
            moved = replace(model, params=unravel(flat), kernels=Kernels())
            return example_losses(task, answer_logits(moved, examples), examples).mean()

        _, times_hessian = jax.linearize(jax.grad(loss), weights)
        start = jax.random.normal(seeded_key(0), weights.shape)
        iterations = min(self.iterations, len(weights))
        value, error = top_eigenvalue(times_hessian, start, iterations)
        return {"sharpness": value, "sharpness_error": error}


def top_eigenvalue(
    product: Callable[[Vector], Vector], start: Vector, iterations: int
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Return a symmetric matrix's highest eigenvalue, and the norm of its vector's residual."""

    def needs_more(known: _Estimate) -> Bool[Array, ""]:
        is_rough = known.error > _TOLERANCE * abs(known.value)
        return is_rough & (known.rounds < _MOST_ROUNDS)

    unknown = _Estimate(
        value=jnp.float32(0), vector=start, error=jnp.float32(jnp.inf), rounds=jnp.int32(0)
    )
    found = jax.lax.while_loop(needs_more, partial(_lanczos, product, iterations), unknown)
    return found.value, found.error


def _lanczos(product: Callable[[Vector], Vector], iterations: int, known: _Estimate) -> _Estimate:
    """Run one round of the Lanczos method, from the best vector that is known."""
    start = known.vector

    def extend(carry: tuple[Array, Vector], row: Array) -> tuple:
        basis, vector = carry
        basis = basis.at[row].set(vector)
        image = product(vector)
        rest = image
        for _ in range(2):  # Once leaves too much rounding in float32.
            rest -= (basis @ rest) @ basis
        # Once the basis spans all that the start reaches, what is left is rounding.
        size = jnp.linalg.norm(rest)
        size *= size > 1e-6 * jnp.linalg.norm(image)
        next_vector = jnp.where(size > 0, rest / size, 0)
        return (basis, next_vector), (vector @ image, size)

    empty_basis = jnp.zeros((iterations, len(start)))
    first_vector = start / jnp.linalg.norm(start)
    entries: tuple[Array, Array]
    (basis, _), entries = jax.lax.scan(extend, (empty_basis, first_vector), jnp.arange(iterations))
    diagonal, beside = entries
    diagonal = jnp.where(basis.any(axis=1), diagonal, diagonal[0])  # A spare row must not add a 0.
    tridiagonal = jnp.diag(diagonal) + jnp.diag(beside[:-1], 1) + jnp.diag(beside[:-1], -1)
    # One matrix at a time, since a batched decomposition can hang on a CPU.
    eigh = jax.custom_batching.sequential_vmap(lambda matrix: jnp.linalg.eigh(matrix))
    values, vectors = eigh(tridiagonal)
    return _Estimate(
        value=values[-1],
        vector=vectors[:, -1] @ basis,
        error=abs(beside[-1] * vectors[-1, -1]),
        rounds=known.rounds + 1,
    )
