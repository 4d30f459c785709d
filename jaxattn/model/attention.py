"""Multi-head attention under any position encoding."""

import math
from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxattn.errors import InputError
from jaxattn.model.attention_functions import AttentionFunction, Softmax
from jaxattn.model.forward import current_pass, site
from jaxattn.model.layers import Dense, HeadNorm, QueryKeyNorm, dropout, soft_cap
from jaxattn.positions import Encoding, Geometry, Pairs


class Attention(nn.Module):
    """Multi-head attention, for use in any Linen module.

        logits = rotate(W_q x) . rotate(W_k x) / sqrt(query_key_width) + bias
        output = W_o (function(logits over the visible keys) W_v x)

    Inside a `Model`, the n-th call of an `Attention` is layer n. It declares that layer's sites,
    from `layer_n.query` to `layer_n.head_output`, which head scores and patching read.

    Attributes:
        encoding: The position encoding. Its `rotate` and `bias` act here. Its `embed` is for the
            enclosing module to add, with `add_positions`.
        geometry: The widths, the number of query heads, and whether attention is causal.
        value_width: The width of each head's values. By default it is `width / heads`.
        key_heads: Fewer than `heads` shares each key and value among adjacent query heads.
        use_bias: Whether the four projections have biases.
        attend_to_self: Whether a query sees its own position.
        window: A query sees this many positions, counting its own.
        length_scaling: Multiply query i's logits by log(i + 1) / log(training length), so that
            attention does not thin out on longer inputs.
        logit_cap: Squash the logits to `cap * tanh(logit / cap)`.
        key_gain: Scales the initial key projection.
        output_gain: Scales the initial output projection.
        dropout: The dropout rate of the pattern. It acts only if the module has a `dropout` key.
        query_key_norm: An RMS norm on queries and keys, over each `head` or the whole `layer`. The
            sites `raw_query` and `raw_key` then hold them before it.
        norm_epsilon: What that norm adds to the mean square.
        function: What turns logits into weights. Among a model's `attention_layers` it is None for
            a subclass that does so in its own `__call__`.
        init_std: The standard deviation of the initial projections, in place of 1 / sqrt(fan-in).

    Example:
        >>> import jax, jax.numpy as jnp, jaxattn
        >>> geometry = jaxattn.Geometry(width=8, heads=2, query_key_width=4, length=5)
        >>> attention = jaxattn.Attention(jaxattn.positions.RoPE(), geometry)
        >>> output, _ = attention.init_with_output(jax.random.key(0), jnp.ones((3, 5, 8)))
        >>> output.shape
        (3, 5, 8)
    """

    encoding: Encoding
    geometry: Geometry
    value_width: int | None = None
    key_heads: int | None = None
    use_bias: bool = False
    attend_to_self: bool = True
    window: int | None = None
    length_scaling: bool = False
    logit_cap: float | None = None
    key_gain: float = 1.0
    output_gain: float = 1.0
    dropout: float = 0.0
    query_key_norm: QueryKeyNorm = "none"
    norm_epsilon: float = 1e-6
    function: AttentionFunction | None = Softmax()
    init_std: float | None = None

    def setup(self) -> None:
        heads = self.geometry.heads
        width = self.geometry.width
        features = self.geometry.query_key_width
        key_heads = self.key_heads or heads
        if heads % key_heads:
            raise InputError(f"key_heads ({key_heads}) must divide heads ({heads}).")
        value_width = self.value_width or width // heads
        dense = partial(Dense, use_bias=self.use_bias, init_std=self.init_std)
        self.query = dense((heads, features))
        self.key = dense((key_heads, features), gain=self.key_gain)
        self.value = dense((key_heads, value_width))
        self.output = dense((width,), gain=self.output_gain)
        self.query_norm = HeadNorm(self.query_key_norm, heads, self.norm_epsilon)
        self.key_norm = HeadNorm(self.query_key_norm, key_heads, self.norm_epsilon)

    def __call__(
        self,
        hidden: Float[Array, "batch length width"],
        scale: Int[Array, " batch"] | None = None,
        *,
        last: int | None = None,
    ) -> Float[Array, "batch query width"]:
        """Attend from every position to those that it sees.

        Args:
            hidden: The vector at each position.
            scale: Each example's size, for encodings that take a scale hint. Inside a `Model` it
                is that of the examples by default.
            last: Attend from the last few positions only.

        Returns:
            The output at each position that attends, without the residual.
        """
        forward = current_pass()
        layer = f"layer_{len(forward.attentions)}"
        kernels = forward.kernels
        forward.weighed_by_function.add(len(forward.attentions))
        forward.attentions.append(self)
        at_keys = jnp.arange(hidden.shape[1])
        at_queries = at_keys[-(last or 0) :]
        if scale is None:
            scale = forward.scale
        pairs = Pairs.of(at_queries, at_keys, scale)

        queries = self.query(hidden, last)
        keys = self._per_query_head(self.key(hidden))
        if self.query_key_norm != "none":
            queries = self.query_norm(site(f"{layer}.raw_query", queries))
            keys = self.key_norm(site(f"{layer}.raw_key", keys))
        queries = site(f"{layer}.query", queries)
        keys = site(f"{layer}.key", keys)
        values = site(f"{layer}.value", self._per_query_head(self.value(hidden)))
        queries = site(f"{layer}.rotated_query", self.rotate(queries, at_queries))
        keys = site(f"{layer}.rotated_key", self.rotate(keys, at_keys))

        products = kernels.einsum("bqhf,bkhf->bhqk", queries, keys)
        logits = site(f"{layer}.logits", self.logits(products, queries, pairs))
        visible = self.visible(pairs, forward.is_padding)[:, None]
        assert self.function
        pattern = site(f"{layer}.pattern", self.function(logits, visible))
        pattern = dropout(self, pattern, self.dropout)

        heads = kernels.attend(pattern, values)
        heads = site(f"{layer}.head_output", heads)
        return self.output(kernels.reshape_features(heads, (-1,)))

    def rotate(
        self, vectors: Float[Array, "batch length head feature"], positions: Int[Array, " length"]
    ) -> Float[Array, "batch length head feature"]:
        """Return `vectors`, which are queries or keys, as they are turned at `positions`."""
        return self.encoding.rotate(vectors, positions, self.geometry)

    def logits(
        self, products: Float[Array, "*shape"], queries: Array, pairs: Pairs
    ) -> Float[Array, "*shape"]:
        """Turn dot products into attention logits. The model and the probes both use this.

        Args:
            products: Rotated queries times rotated keys, of shape (batch, head, query, key).
            queries: The rotated queries, which the encoding's bias may read.
            pairs: The positions of the queries and the keys.

        Returns:
            The logits, before the causal mask.
        """
        geometry = self.geometry
        params = position_params(self, self.encoding.init_bias, geometry)
        bias = self.encoding.bias(params, queries, pairs, geometry)
        logits = products * geometry.query_key_width**-0.5
        logits = logits + (0.0 if bias is None else bias)
        if self.length_scaling:
            logits = logits * jnp.log(pairs.query[None] + 1) / math.log(max(geometry.length, 2))
        return soft_cap(logits, self.logit_cap)

    def visible(
        self, pairs: Pairs, is_padding: Bool[Array, "batch key"] | None = None
    ) -> Bool[Array, "#batch query key"]:
        """Return which keys each query sees, among these `pairs` of positions.

        An encoder does not see the keys marked in `is_padding`. A causal query precedes them.
        """
        distance = pairs.query - pairs.key
        if not self.geometry.causal:
            distance = abs(distance)
        nearest = 0 if self.attend_to_self else 1
        visible = distance >= nearest
        if self.window is not None:
            visible &= distance < self.window
        if is_padding is None or self.geometry.causal:
            return visible
        return visible & ~is_padding[:, None]

    def _per_query_head(self, shared: Float[Array, "batch length key_head feature"]) -> Array:
        copies = self.geometry.heads // shared.shape[2]
        if copies == 1:
            return shared
        return jnp.repeat(shared, copies, axis=2)


def add_positions(
    module: nn.Module, hidden: Float[Array, "*shape"], encoding: Encoding, geometry: Geometry
) -> Float[Array, "*shape"]:
    """Add an encoding's position embedding, if it has one, as `ape` and `sinusoidal` do.

    It is declared as the site `position_embedding`, so that head scores leave it in place when
    they swap tokens.

    Args:
        module: The calling module, which will hold the encoding's parameters.
        hidden: The token embeddings, of shape (batch, position, width).
        encoding: The position encoding.
        geometry: The geometry that the module's `Attention` layers have.

    Returns:
        `hidden` plus the position embedding, or `hidden` itself if there is none.
    """
    params = position_params(module, encoding.init_embedding, geometry)
    added = encoding.embed(params, jnp.arange(hidden.shape[1]), geometry)
    if added is None:
        return hidden
    return hidden + site("position_embedding", jnp.broadcast_to(added, hidden.shape))


def position_params(module: nn.Module, init: Callable, geometry: Geometry) -> dict[str, Array]:
    """Return an encoding's parameters. They lie under `position`, if it has any."""
    if module.is_initializing():
        params = init(module.make_rng("params"), geometry)
        if params:
            module.put_variable("params", "position", params)
    return dict(module.get_variable("params", "position", {}))
