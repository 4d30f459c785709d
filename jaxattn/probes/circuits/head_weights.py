"""Each head's QK and OV circuits, and how heads compose (Elhage et al., 2021)."""

from typing import Any, Literal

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
Factors = tuple[Array, Array]  # Matrices `left @ right.T`, kept as their two narrow factors.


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
        by_layer = [
            _circuits(parts, layer, attention, offsets)
            for layer, attention in enumerate(model.attention_layers())
        ]
        qk, ov = jax.tree.map(lambda *layers: jnp.stack(layers), *by_layer)
        by_query, by_key, qk_spectrum = _decomposed(qk)
        by_value, written, ov_spectrum = _decomposed(ov)

        labels: dict[str, Any] = {"offset": offsets}
        heads = ["layer", "head"]
        pairs = ["source_layer", "source_head", *heads]
        pairs_by_offset = [*pairs, "offset"]
        results: dict[str, Labelled | Array] = {
            "qk_spectrum": Labelled(qk_spectrum, [*heads, "offset", "qk_rank"], labels),
            "ov_spectrum": Labelled(ov_spectrum, [*heads, "ov_rank"]),
            "query_composition": Labelled(_composition(written, by_query), pairs_by_offset, labels),
            "key_composition": Labelled(_composition(written, by_key), pairs_by_offset, labels),
            "value_composition": Labelled(_composition(written, by_value), pairs),
            "random_composition": jnp.float32(parts.settings.width**-0.5),
        }
        if self.basis == "none":
            return results

        if self.basis == "tokens":
            qk, ov = _between_tokens(parts, qk, ov)
            for axis in ("query_input", "key_input", "value_input"):
                labels[axis] = task.vocabulary
            labels["written"] = task.outputs
        qk_axes = [*heads, "offset", "query_input", "key_input"]
        ov_axes = [*heads, "value_input", "written"]
        results["qk_circuit"] = Labelled(_multiplied(qk), qk_axes, labels)
        results["ov_circuit"] = Labelled(_multiplied(ov), ov_axes, labels)
        return results


def _circuits(
    parts: Parts, layer: int, attention: Attention, offsets: list[int]
) -> tuple[Factors, Factors]:
    """Return a layer's QK and OV circuits. A factor is over head, (offset,) width and feature."""

    def kernel(part: str) -> Array:
        return parts.folded(layer, part) * parts.head_gain(layer, part)[None]

    def rotated(vectors: Array, positions: list[int]) -> Factor:
        repeated = jnp.repeat(vectors[:, None], len(positions), axis=1)
        return attention.rotate(repeated, jnp.array(positions)).transpose(2, 1, 0, 3)

    queries = rotated(kernel("query"), [max(offset, 0) for offset in offsets])
    queries = queries * queries.shape[-1] ** -0.5
    keys = rotated(kernel("key"), [max(-offset, 0) for offset in offsets])
    values = kernel("value").swapaxes(0, 1)
    written = parts.norm("attention_output_norm", layer).fold(parts.output(layer))
    # Every later norm removes what `centre` does.
    written = parts.norm("attention_norm", layer).centre(written)
    return (queries, keys), (values, written.mT)


def _multiplied(factors: Factors) -> Array:
    left, right = factors
    return left @ right.mT


def _decomposed(factors: Factors) -> tuple[Factor, Factor, Float[Array, "... feature"]]:
    """Return U S, V S and S, of the singular value decomposition U S V^T."""

    @jax.custom_batching.sequential_vmap  # A batched decomposition can hang on a CPU.
    def of_matrix(left: Factor, right: Factor) -> tuple[Array, Array, Array]:
        left, inner_left = jnp.linalg.qr(left)
        right, inner_right = jnp.linalg.qr(right)
        core = inner_left @ inner_right.T
        return left @ core, right @ core.T, jnp.linalg.svd(core, compute_uv=False)

    of_each = jnp.vectorize(of_matrix, signature="(w,f),(w,f)->(w,r),(w,r),(r)")
    return of_each(*factors)


def _between_tokens(parts: Parts, qk: Factors, ov: Factors) -> tuple[Factors, Factors]:
    """Change the circuits' bases, from the residual stream to tokens and outputs."""
    embedded = parts.params["tokens"]["embedding"] * parts.settings.embedding_scale
    tokens = embedded * parts.norm("attention_norm", 0).scale(embedded)
    readout = parts.norm("final_norm").fold(jnp.eye(parts.settings.width)) @ parts.readout

    def in_basis(basis: Array, factor: Array) -> Array:
        return jnp.einsum("tw,...wf->...tf", basis, factor)

    queries, keys = qk
    values, written = ov
    qk = (in_basis(tokens, queries), in_basis(tokens, keys))
    ov = (in_basis(tokens, values), in_basis(readout.T, written))
    return qk, ov


def _composition(written: Factor, read: Float[Array, "... width read"]) -> Float[Array, "..."]:
    """Return scores over the layer and head that write, and then the axes of those that read."""

    def with_all_readers(source: Factor) -> Array:
        products = jnp.einsum("wr,...wf->...rf", source, read)
        product_norms = jnp.linalg.norm(products, axis=(-2, -1))
        read_norms = jnp.linalg.norm(read, axis=(-2, -1))
        return product_norms / (jnp.linalg.norm(source) * read_norms)

    scores = jax.lax.map(with_all_readers, jax.lax.collapse(written, 0, 2))
    scores = scores.reshape(*written.shape[:2], *scores.shape[1:])
    source_layer, _, layer, *_ = jnp.indices(scores.shape)
    return jnp.where(source_layer < layer, scores, jnp.nan)
