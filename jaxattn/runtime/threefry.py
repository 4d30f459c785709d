"""JAX's default random generator, with the same bits, in a form that a CPU runs faster.

On a CPU, JAX keeps Threefry's 20 rounds in a loop, which passes over its arrays and copies them in
each turn. Spelt out, they are one pass. The algorithm is Threefry-2x32 of Salmon et al. (2011).
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl, threefry_prng_impl
from jaxtyping import Array, PRNGKeyArray, UInt32

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
Words = UInt32[Array, "*shape"]


def unrolled(key: PRNGKeyArray) -> PRNGKeyArray:
    """Return the same key under this generator. A few samplers, such as `poisson`, refuse it."""
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=_UNROLLED)


@jax.jit
def _hash(key: UInt32[Array, " 2"], counter: Words) -> tuple[Words, Words]:
    keys = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    left = jnp.full_like(counter, keys[0])
    right = counter + keys[1]
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            left = jax.lax.add(left, right)
            right = left ^ ((right << bits) | (right >> (32 - bits)))
        left = left + keys[turn % 3]
        right = right + (keys[(turn + 1) % 3] + turn)
    return left, right


# Without the barriers, XLA would hash again for each reader of a result.
def _fold_in(key: UInt32[Array, " 2"], data: Words | int) -> UInt32[Array, "*shape 2"]:
    words = jax.lax.optimization_barrier(_hash(key, data))
    return jnp.stack(words, axis=-1)


def _split(key: UInt32[Array, " 2"], shape: tuple[int, ...]) -> UInt32[Array, "*shape 2"]:
    counter = jnp.arange(math.prod(shape), dtype="uint32")
    return _fold_in(key, counter).reshape(*shape, 2)


def _random_bits(key: UInt32[Array, " 2"], width: int, shape: tuple[int, ...]) -> Array:
    if width != 32:
        return threefry_prng_impl.random_bits(key, width, shape)
    counter = jnp.arange(math.prod(shape), dtype="uint32")
    left, right = _hash(key, counter)
    return jax.lax.optimization_barrier(left ^ right).reshape(shape)


_UNROLLED = define_prng_impl(
    key_shape=(2,),
    seed=threefry_prng_impl.seed,
    split=_split,
    random_bits=_random_bits,
    fold_in=_fold_in,
    name="unrolled_threefry2x32",
    tag="unrolled",
)
