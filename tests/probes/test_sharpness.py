"""The Hessian's top eigenvalue, against that of the dense matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jaxattn
from jaxattn.probes import Sharpness
from jaxattn.probes.curvature import top_eigenvalue
from jaxattn.tasks import Modular


@pytest.mark.slow
@pytest.mark.parametrize("on", ["training", pytest.param("held_out", marks=pytest.mark.slow)])
def test_sharpness_is_the_top_eigenvalue_of_the_dense_hessian(on):
    task = Modular(modulus=5)
    architecture = jaxattn.Transformer(layers=1, width=4, mlp_width=4)
    model = jaxattn.Model.init(architecture, jaxattn.Signature(6, 5, (3,)), jax.random.key(0))
    examples = task.subset(99, held_out=on != "training")
    weights, unravel = ravel_pytree(model)

    def loss(flat):
        logits = unravel(flat)(examples).logits[:, -1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, examples.answer[:, 0]).mean()

    spectrum = np.linalg.eigvalsh(np.float64(jax.jit(jax.hessian(loss))(weights)))
    found = jax.jit(lambda: Sharpness(on=on)(model, task, task.subset(99, held_out=True)))()
    assert found["sharpness"].values == pytest.approx(spectrum[-1], rel=1e-4)
    assert found["sharpness_error"].values < 0.01 * spectrum[-1]


@pytest.mark.parametrize("spectrum", [[-50, 1, 2, 3], [2, 2, 2, 2], [-3, -2, -1, -1], [0, 0, 0, 0]])
def test_the_top_is_the_highest_and_not_the_largest_in_size(spectrum):
    value, error = top_eigenvalue(lambda x: jnp.float32(spectrum) * x, jnp.arange(1.0, 5), 4)
    assert value == pytest.approx(max(spectrum), abs=1e-4) and error < 1e-4


def test_too_few_iterations_are_repeated_until_the_error_is_small():
    spectrum = jnp.linspace(0, 1, 200)  # One round of three reaches 0.89.
    value, error = top_eigenvalue(lambda x: spectrum * x, jnp.ones(200), 3)
    assert value == pytest.approx(1, abs=0.01) and error <= 0.01
