"""Own code as a user of the first release wrote it. A stored run names it, so it never changes."""

import jax
import jax.numpy as jnp

import jaxattn


class Smallest(jaxattn.Task):
    length: int = 4

    @property
    def vocabulary(self):
        return [*"01234", "?"]

    def sample(self, key):
        digits = jax.random.randint(key, (self.length,), 0, 5)
        return jaxattn.Example(
            jnp.append(digits, 5), digits.min(), heuristics={"zero": jnp.array(0)}
        )


class Slope(jaxattn.Encoding):
    start: jaxattn.Traced[float] = 0.1

    def init_bias(self, key, geometry):
        return {"slope": self.start * jnp.ones(geometry.heads)}

    def bias(self, params, queries, pairs, geometry):
        return -params["slope"][None, :, None, None] * (pairs.query - pairs.key)[:, None]


class FirstToken(jaxattn.Probe):
    def measure(self, model, task, examples):
        attention = model(examples).activations["layer_0.pattern"][:, :, -1, 0]
        return {"first_token": jaxattn.Labelled(attention.mean(axis=0), ["head"])}
