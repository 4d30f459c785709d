"""Each head's QK and OV circuits, and how heads compose (Elhage et al., 2021)."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import Field

from jaxattn.examples import Example
from jaxattn.model import Attention, Model
from jaxattn.probes.circuits.parts import Parts
from jaxattn.probes.contract import Labelled, Measurements, Probe
from jaxattn.tasks import Task

Factor = Float[Array, "... width feature"]


class _Product(NamedTuple):
    """Matrices `left @ right.T`, which are kept as their two narrow factors."""

    left: Factor
    right: Factor

    def sides(self) -> tuple[Factor, Factor, Float[Array, "... feature"]]:
        """U S, V S and S, of the decomposition U S V^T."""

        @jax.custom_batching.sequential_vmap  # A batched decomposition can hang on a CPU.
        def of_one(left: Factor, right: Factor) -> tuple[Array, Array, Array]:
            (left, inner_left) = jnp.linalg.qr(left)
            (right, inner_right) = jnp.linalg.qr(right)
            core = inner_left @ inner_right.T
            return left @ core, right @ core.T, jnp.linalg.svd(core, compute_uv=False)

        return jnp.vectorize(of_one, signature="(w,f),(w,f)->(w,r),(w,r),(r)")(*self)


class HeadWeights(Probe):
    """Read each head's two circuits from its weights, with the norms' gains and centring folded in.

    For vectors x at the query and y at the key, each divided by its norm's scale, a head's logit is
    `x @ qk_circuit @ y`, and it writes `y @ ov_circuit`. Under RoPE the first depends on the
    `offset` from the key to the query. Biases, an encoding's included, are left out. Under a
    `query_key_norm`, the logit is also divided by that norm's scales of the query and the key.

    - `qk_circuit`: over layer, head, offset, `query_input` and `key_input`.
    - `ov_circuit`: over layer, head, `value_input` and `written`.
    - `qk_spectrum` and `ov_spectrum`: their singular values, in the residual stream.
    - `query_composition`, `key_composition` and `value_composition`: how much of what the head at
      `source_layer` and `source_head` writes is read by a later head's query, key or value. For
      the two circuits A and B, it is |A B| / (|A| |B|) in the Frobenius norm.
    - `random_composition`: what two unrelated heads get, which is 1 / sqrt(width).

    Attributes:
        offsets: How far the query lies after the key, for each QK circuit.
        basis: `residual` gives the two circuits between directions of the residual stream. `tokens`
            gives them from each token's normed embedding, and the OV circuit to each output's logit
            before the final norm's scale. `none` leaves them out, as a large model needs.
    """

    name = "head_weights"
    offsets: tuple[int, ...] = Field(default=(0, 1, 2), min_length=1)
    basis: Literal["residual", "tokens", "none"] = "residual"

    def unused(self) -> dict[str, str]:
        return {"examples": f"the probe {self.name}"}

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        parts = Parts.of(model, self.name)
        offsets = sorted(set(self.offsets))
        each = [_circuits(parts, *one, offsets) for one in enumerate(model.attention_layers())]
        qk, ov = jax.tree.map(lambda *layers: jnp.stack(layers), *each)
        (by_query, by_key, qk_spectrum) = qk.sides()
        (by_value, written, ov_spectrum) = ov.sides()
        labels: dict[str, Any] = {"offset": offsets}
        heads = ["layer", "head"]
        pairs = ["source_layer", "source_head", *heads]
        results = {
            "qk_spectrum": Labelled(qk_spectrum, [*heads, "offset", "qk_rank"], labels),
            "ov_spectrum": Labelled(ov_spectrum, [*heads, "ov_rank"]),
            "query_composition": Labelled(
                _composition(written, by_query), [*pairs, "offset"], labels
            ),
            "key_composition": Labelled(_composition(written, by_key), [*pairs, "offset"], labels),
            "value_composition": Labelled(_composition(written, by_value), pairs),
            "random_composition": jnp.float32(parts.settings.width**-0.5),
        }
        if self.basis == "none":
            return results
        if self.basis == "tokens":
            qk, ov = _between_tokens(parts, qk, ov)
            inputs = dict.fromkeys(("query_input", "key_input", "value_input"), task.vocabulary)
            labels = labels | inputs | {"written": task.outputs}
        return results | {
            "qk_circuit": Labelled(
                qk.left @ qk.right.mT, [*heads, "offset", "query_input", "key_input"], labels
            ),
            "ov_circuit": Labelled(
                ov.left @ ov.right.mT, [*heads, "value_input", "written"], labels
            ),
        }


def _circuits(
    parts: Parts, layer: int, attention: Attention, offsets: list[int]
) -> tuple[_Product, _Product]:
    """Over head, for QK then offset, width and feature."""
    norm = parts.norm("attention_norm", layer)
    queries, keys, values = (
        parts.folded(layer, part) * parts.head_gain(layer, part)[None]
        for part in ("query", "key", "value")
    )

    def turned(vectors: Array, positions: list[int]) -> Factor:
        repeated = jnp.repeat(vectors[:, None], len(positions), axis=1)
        return attention.rotate(repeated, jnp.array(positions)).transpose(2, 1, 0, 3)

    queries = turned(queries, [max(n, 0) for n in offsets]) * queries.shape[-1] ** -0.5
    # Every later norm removes what `centre` does.
    written = norm.centre(parts.norm("attention_output_norm", layer).fold(parts.output(layer)))
    qk = _Product(queries, turned(keys, [max(-n, 0) for n in offsets]))
    return qk, _Product(values.swapaxes(0, 1), written.mT)


def _between_tokens(parts: Parts, qk: _Product, ov: _Product) -> tuple[_Product, _Product]:
    embedded = parts.params["tokens"]["embedding"] * parts.settings.embedding_scale
    scaled = embedded * parts.norm("attention_norm", 0).scale(embedded)
    readout = parts.norm("final_norm").fold(jnp.eye(parts.settings.width)) @ parts.readout
    bases = _Product(scaled, scaled), _Product(scaled, readout.T)
    return jax.tree.map(lambda *two: jnp.einsum("tw,...wf->...tf", *two), bases, (qk, ov))


def _composition(written: Factor, read: Float[Array, "... width read"]) -> Float[Array, "..."]:
    """Over the layer and head that write, and then the axes of those that read."""

    def with_all(source: Factor) -> Array:
        product = jnp.linalg.norm(jnp.einsum("wr,...wf->...rf", source, read), axis=(-2, -1))
        return product / (jnp.linalg.norm(source) * jnp.linalg.norm(read, axis=(-2, -1)))

    scores = jax.lax.map(with_all, jax.lax.collapse(written, 0, 2))
    scores = scores.reshape(*written.shape[:2], *scores.shape[1:])
    source_layer, _, layer, *_ = jnp.indices(scores.shape)
    return jnp.where(source_layer < layer, scores, jnp.nan)
