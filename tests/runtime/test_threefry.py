"""The unrolled generator against JAX's own."""

import jax
import numpy as np
import pytest

from jaxattn.runtime.threefry import unrolled


def draws(key, step):
    keys = jax.random.split(jax.random.fold_in(key, step), (2, 3))
    return (
        jax.random.key_data(keys),
        jax.vmap(lambda one: jax.random.uniform(one, (5, 7)))(keys[1]),
        jax.random.randint(keys[0, 0], (), 0, 1000),
        jax.random.bits(keys[0, 1], (9,), "uint8"),
    )


@pytest.mark.parametrize(("seed", "step"), [(0, 0), (7, 3000), (2**31 - 1, 2**31 - 1)])
def test_it_draws_the_same_bits(seed, step):
    key = jax.random.key(seed)
    for found, expected in zip(draws(unrolled(key), step), draws(key, step), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
