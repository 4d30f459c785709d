"""The order in which training visits a finite set, as a pure function of the step.

Each epoch is a fresh permutation, and a batch may straddle two. No permutation is ever laid out
in memory: each place is mapped to its row by the swap-or-not shuffle (Hoang, Morris and Rogaway,
arXiv 1208.1176).
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, UInt32

_ROUNDS = 32


def rows_at(key: PRNGKeyArray, step: Int[Array, ""], batch: int, count: int) -> Int[Array, " row"]:
    """The rows, of `count`, in the batch that leads to `step`."""
    epoch, first = _divmod_of_product(jnp.asarray(step - 1, jnp.uint32), batch, count)
    later, places = jnp.divmod(first + jnp.arange(batch, dtype=jnp.uint32), jnp.uint32(count))
    secrets = jax.random.bits(key, (_ROUNDS,), jnp.uint32)

    def swap_or_not(at: Int[Array, ""], rows: UInt32[Array, " row"]) -> UInt32[Array, " row"]:
        secret = _mix(secrets[at] ^ _mix(epoch + later))
        partners = (secret % count + count - rows) % count
        return jnp.where(_mix(_mix(secret) ^ jnp.maximum(rows, partners)) >> 31, partners, rows)

    return jax.lax.fori_loop(0, _ROUNDS, swap_or_not, places).astype(jnp.int32)


def _divmod_of_product(number: UInt32[Array, ""], factor: int, count: int) -> tuple[Array, Array]:
    """`divmod(number * factor, count)` by long multiplication, since the product may overflow."""
    whole, part = jnp.divmod(number, jnp.uint32(count))
    quotient = rest = jnp.uint32(0)
    for bit in map(int, f"{factor:b}"):
        doubled, rest = jnp.divmod(2 * rest, jnp.uint32(count))
        added, rest = jnp.divmod(rest + bit * part, jnp.uint32(count))
        quotient = 2 * quotient + doubled + added + bit * whole
    return quotient, rest


def _mix(word: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """The finaliser of MurmurHash3."""
    word = (word ^ word >> 16) * jnp.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * jnp.uint32(0xC2B2AE35)
    return word ^ word >> 16
