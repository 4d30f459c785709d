"""A network joined to its weights."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, PRNGKeyArray

from jaxattn.errors import InputError
from jaxattn.examples import ABSTAIN, Example
from jaxattn.model.attention import Attention
from jaxattn.model.contract import Architecture, Params, Signature
from jaxattn.model.edits import Edit
from jaxattn.model.forward import ForwardPass
from jaxattn.model.kernels import Kernels
from jaxattn.runtime.display import shapes_table


class Output(NamedTuple):
    """What a model gives.

    Attributes:
        logits: The logit of each output at each position.
        activations: The array at each site, by its name, such as `layer_0.pattern`.
    """

    logits: Float[Array, "*batch position output"]
    activations: dict[str, Array]

    def __repr__(self) -> str:
        return f"Output(logits of shape {np.shape(self.logits)}, {len(self.activations)} sites)"

    def _repr_html_(self) -> str:
        return shapes_table(repr(self), {"logits": self.logits} | self.activations)


@dataclass(frozen=True)
class _Static:
    """The part of a model that is no array. Models with equal keys share a compilation."""

    key: Hashable
    architecture: Architecture = field(compare=False)
    signature: Signature
    kernels: Kernels
    steering: Callable | None
    encode: Callable | None


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A network with its weights. Call it on tokens or on examples.

    It is a pytree whose leaves are its parameters and edits, so it can be an argument of
    `jax.jit`, `jax.grad` and `jax.vmap`. `run.model(step)` gives a trained one.

    Attributes:
        architecture: The network's settings.
        signature: The sizes of its inputs and outputs.
        params: Its parameters, as nested dicts.
        edits: Edits that it makes in every call, before that call's own.
        dropout_key: The random key for dropout. Only training sets it.
        kernels: How products and norms are computed. Only training sets it.
        steering: Gives the edits for a batch that `train.steering` makes at this step, if any does.
        encode: Turns text into tokens. A pretrained model has it, and so takes strings.

    Example:
        >>> import jax, jaxattn
        >>> signature = jaxattn.Signature(vocabulary_size=5, output_size=5, token_shape=(3,))
        >>> model = jaxattn.Model.init(jaxattn.Transformer(layers=1), signature, jax.random.key(0))
        >>> model([4, 0, 2]).activations["layer_0.pattern"].shape  # Head, query, key.
        (2, 3, 3)
        >>> jax.jit(jax.grad(lambda model: model([4, 0, 2]).logits[-1, 0]))(model)
        Model(transformer, 4,480 parameters)
    """

    architecture: Architecture
    signature: Signature
    params: Params
    edits: tuple[Edit, ...] = ()
    dropout_key: PRNGKeyArray | None = None
    kernels: Kernels = field(default_factory=Kernels)
    steering: Callable[[Example], Sequence[Edit]] | None = None
    encode: Callable[[str], Sequence[int]] | None = None

    @classmethod
    def init(cls, architecture: Architecture, signature: Signature, key: PRNGKeyArray) -> "Model":
        """Return a model of this architecture and signature, with weights drawn from `key`."""
        module = architecture.module(signature)
        if not isinstance(module, nn.Module):
            raise InputError(f"{architecture.name}: `module` must return a flax.linen.Module.")
        tokens = jnp.zeros((1, *signature.token_shape), jnp.int32)
        scale = jnp.ones(1, jnp.int32)
        keywords = _keywords(module, scale=scale, last=None, train=False)
        with ForwardPass(scale=scale).opened():
            variables = module.init(key, tokens, **keywords)
        collections = set(variables) - {"intermediates"}
        if collections != {"params"}:
            raise InputError(
                f"{architecture.name} has the variables {sorted(collections)}, and needs `params` "
                "alone. Use a norm without running statistics, such as nn.LayerNorm."
            )
        return cls(architecture, signature, dict(variables["params"]))

    def __call__(
        self, inputs: Any, *, scale: Any = None, edits: Sequence[Edit] = (), last: int | None = None
    ) -> Output:
        """Run the network on a batch, or on one sequence.

        Args:
            inputs: Token indices, an `Example`, or a run's `examples`. A pretrained model also
                takes a string, or a list of strings of equally many tokens.
            scale: Each input's size, for encodings with a scale hint. Examples bring their own.
            edits: Changes to activations, applied in order.
            last: Compute the outputs of the last few positions only, which is faster. The final
                layer's query axis may then be that short too.

        Returns:
            The logits and the named activations. They have a batch axis if the input has one.
        """
        examples = inputs.as_batch() if hasattr(inputs, "as_batch") else inputs
        if isinstance(examples, Example):
            inputs = examples.tokens
            if scale is None:
                scale = examples.scale
        elif self.encode:
            inputs = _encoded(inputs, self.encode)

        tokens = _checked_tokens(inputs, self.signature)
        is_single = tokens.ndim == len(self.signature.token_shape)
        if is_single:
            tokens = tokens[None]

        edits = [*self.edits, *_checked_edits(edits)]
        if self.steering:
            batch = _as_batch(examples, tokens, is_single)
            edits = [*self.steering(batch), *edits]

        logits, forward = self._run(tokens, scale, edits, last)
        output = Output(logits, forward.activations)
        if is_single:
            return jax.tree.map(lambda array: array[0], output)
        return output

    def with_params(self, params: Params) -> "Model":
        """Return the same network with other `params`, given as nested dicts."""
        return replace(self, params=params)

    def with_edits(self, *edits: Edit) -> "Model":
        """Return a model that always makes these edits, for any probe to measure."""
        return replace(self, edits=(*self.edits, *_checked_edits(edits)))

    @property
    def module(self) -> nn.Module:
        """The Linen module, bound to the weights."""
        params = jax.tree.map(jnp.asarray, self.params)
        keys = {} if self.dropout_key is None else {"dropout": self.dropout_key}
        module = self.architecture.module(self.signature)
        return module.bind({"params": params}, rngs=keys)

    def attention_layers(self) -> list[Attention]:
        """Return each `Attention` that the network calls, in order, bound to its weights.

        Each one's `name` is the dotted path of its parameters.
        """
        called: list[Any] = []
        plain = Model(self.architecture, self.signature, self.params)

        def record_calls(tokens: Array) -> None:
            _, forward = plain._run(tokens, scale=1, edits=(), last=None)
            for place, attention in enumerate(forward.attentions):
                is_declared = place in forward.weighed_by_function
                called.append((attention, attention.function if is_declared else None))

        shape = (1, *self.signature.token_shape)
        jax.eval_shape(record_calls, jax.ShapeDtypeStruct(shape, jnp.int32))

        all_params = jax.tree.map(jnp.asarray, self.params)
        layers = []
        for attention, function in called:
            params = all_params
            for name in attention.path:
                params = params[name]
            unbound = attention.clone(name=".".join(attention.path), function=function)
            layers.append(unbound.bind({"params": params}))
        return layers

    def _run(
        self, tokens: Array, scale: Any, edits: Sequence[Edit], last: int | None
    ) -> tuple[Float[Array, "batch position output"], ForwardPass]:
        batch, length = tokens.shape[:2]
        if last is not None and last not in range(1, length + 1):
            raise InputError(f"last must be from 1 to the length, {length}, not {last}.")
        if np.shape(scale) not in ((), (1,), (batch,)):
            raise InputError(f"scale needs one number, or one for each of {batch} examples.")
        if scale is not None:
            scale = jnp.broadcast_to(jnp.asarray(scale), batch)

        kernels = self.kernels.for_pass(batch, length)
        forward = ForwardPass(
            edits=edits,
            length=length,
            scale=scale,
            kernels=kernels,
            is_padding=self.signature.is_padding(tokens),
        )
        module = self.module
        keywords = _keywords(module, scale=scale, last=last, train=self.dropout_key is not None)
        with forward.opened(), kernels.pinned():
            logits = module(tokens, **keywords)
        if kernels.precision == "bfloat16" and not forward.attentions:
            raise InputError(
                f"model: {self.architecture.name} computes in float32 only. Drop train.precision."
            )

        logits = self._checked_logits(logits, batch, length, last)
        # Under jit a token that is out of range cannot raise an error, so its logits become NaN.
        is_known = (tokens >= 0) & (tokens < self.signature.vocabulary_size)
        are_all_known = is_known.reshape(batch, -1).all(axis=1)
        return jnp.where(are_all_known[:, None, None], logits, jnp.nan), forward

    def _checked_logits(self, logits: Any, batch: int, length: int, last: int | None) -> Array:
        """Return what the module gave as float32 logits of all positions, or of the `last` few."""
        shape = getattr(logits, "shape", None)
        outputs = self.signature.output_size
        if shape == (batch, outputs) and last in (None, 1):
            logits = logits[:, None]
        elif shape not in ((batch, length, outputs), (batch, last, outputs)):
            raise InputError(
                f"{self.architecture.name} must give logits of shape (batch, length, outputs), "
                f"here {(batch, length, outputs)}, and gave {shape or type(logits).__name__}."
            )
        return jnp.asarray(logits[:, -(last or 0) :].astype(jnp.float32))

    def tree_flatten(self) -> tuple[tuple, _Static]:
        key: Hashable
        try:
            key = (hash(self.architecture), self.architecture)
        except TypeError:  # In a sweep the architecture holds tracers, which cannot be compared.
            key = id(self.architecture)
        static = _Static(
            key=key,
            architecture=self.architecture,
            signature=self.signature,
            kernels=self.kernels,
            steering=self.steering,
            encode=self.encode,
        )
        return (self.params, self.edits, self.dropout_key), static

    @classmethod
    def tree_unflatten(cls, static: _Static, children: Sequence) -> "Model":
        params, edits, dropout_key = children
        return cls(
            architecture=static.architecture,
            signature=static.signature,
            params=params,
            edits=edits,
            dropout_key=dropout_key,
            kernels=static.kernels,
            steering=static.steering,
            encode=static.encode,
        )

    def __repr__(self) -> str:
        count = sum(np.size(leaf) for leaf in jax.tree.leaves(self.params))
        edited = "".join(f", edited at {edit.site}" for edit in self.edits)
        if self.steering:
            edited += ", steered"
        return f"Model({self.architecture.name}, {count:,} parameters{edited})"

    def _repr_html_(self) -> str:
        return shapes_table(repr(self), flatten_dict(self.params, sep="."))


def _keywords(module: nn.Module, scale: Any, last: int | None, train: bool) -> dict[str, Any]:
    """Return those of the optional keywords that the module's `__call__` names."""
    offered = {"scale": scale, "last": last, "train": train}
    named = inspect.signature(module).parameters
    return {name: value for name, value in offered.items() if name in named}


def _encoded(inputs: Any, encode: Callable[[str], Sequence[int]]) -> Any:
    """Turn each string among the inputs into its tokens."""
    return jax.tree.map(lambda leaf: encode(leaf) if isinstance(leaf, str) else leaf, inputs)


def _as_batch(given: Any, tokens: Array, is_single: bool) -> Example:
    """Return the input as a task's methods take it. Bare tokens ask for an answer at their end."""
    if not isinstance(given, Example):
        return Example(tokens, answer=jnp.full((len(tokens), 1), ABSTAIN))
    if is_single:
        return jax.tree.map(lambda array: jnp.asarray(array)[None], given)
    return jax.tree.map(jnp.asarray, given)


def _checked_tokens(inputs: Any, signature: Signature) -> Array:
    try:
        tokens = inputs if isinstance(inputs, jax.Array) else np.asarray(inputs)
    except ValueError:
        raise InputError(
            "The sequences of a batch must be equally long. Call the model on each in turn."
        ) from None
    _, *parts = signature.token_shape
    size = signature.vocabulary_size
    rank_fits = tokens.ndim - len(parts) in (1, 2) and tokens.size > 0
    parts_fit = list(tokens.shape[tokens.ndim - len(parts) :]) == parts
    if not (rank_fits and parts_fit and jnp.issubdtype(tokens.dtype, jnp.integer)):
        expected = ", ".join(["length", *map(str, parts)])
        raise InputError(
            f"Tokens must be integers of shape ({expected}) or (batch, {expected}), "
            f"not {tokens.dtype} of shape {tokens.shape}."
        )
    if not isinstance(tokens, jax.core.Tracer):
        values = np.asarray(tokens)
        outside = values[(values < 0) | (values >= size)]
        if outside.size:
            raise InputError(f"Token {outside[0]} is outside the vocabulary, 0 to {size - 1}.")
    return jnp.asarray(tokens, jnp.int32)


def _checked_edits(edits: Any) -> list[Edit]:
    if isinstance(edits, Iterable):
        listed = list(edits)
        if all(isinstance(edit, Edit) for edit in listed):
            return listed
    raise InputError("Give edits as in model(x, edits=[Edit(...)]) or with_edits(Edit(...)).")
