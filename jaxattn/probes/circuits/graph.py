"""A transformer as a graph, in which each target reads the sum of what some sources write.

The sources are the embedding, the heads and the MLPs. The targets are each head's query, key and
value, each MLP, and the readout. The model itself is run, with edits at the targets' sites.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxattn.errors import InputError
from jaxattn.model import Edit, Model
from jaxattn.model.forward import current_pass
from jaxattn.probes.circuits.parts import Parts

Activations = Mapping[str, Array]
Written = list[Float[Array, "..."]]  # For each writer, over source, batch, position and width.
ByEdge = Float[Array, "source target"]
EdgeSet = Bool[Array, "source target"]
PROJECTIONS = ("query", "key", "value")
_SUMS = (".input", ".attention_output", ".mlp_input", ".output")


class Writer(NamedTuple):
    """The sources at one site: a layer's heads, or a single one."""

    site: str
    layer: int
    sources: slice


class Reader(NamedTuple):
    """The targets at one site, and the `writers` whose sum they read."""

    site: str
    layer: int
    targets: slice
    writers: range

    @property
    def part(self) -> str:
        return self.site.partition(".")[2].removeprefix("raw_")


@dataclass(frozen=True)
class _Computed(Edit):
    """An edit whose `value` is a function of the activation, and of those that came before it."""

    def cropped(self, shape: tuple[int, ...], length: int) -> Edit:
        return self

    def apply(self, activation: Array) -> Array:
        return self.value(activation, current_pass().activations)


@dataclass(frozen=True)
class Graph:
    model: Model
    parts: Parts
    sources: list[str]
    targets: list[str]
    writers: list[Writer]
    readers: list[Reader]

    @classmethod
    def of(cls, model: Model, probe: str) -> "Graph":
        for site in (edit.site for edit in model.edits if edit.site != "layer_0.input"):
            if site.endswith(_SUMS):
                raise InputError(
                    f"After an edit of {site}, the residual stream is no sum of what heads and "
                    f"MLPs write, which {probe} needs. Edit head_output or mlp_output instead."
                )
        graph = cls(model, Parts.of(model, probe), [], [], [], [])
        settings = graph.parts.settings
        first = 0
        graph._add_writer("input", 0, ["embedding"])
        for layer in range(settings.layers):
            heads = [f"L{layer}H{n}" for n in range(settings.heads)]
            before = len(graph.writers)
            inputs = range(first, before)
            for part in PROJECTIONS:
                is_normed = settings.query_key_norm != "none" and part != "value"
                site = f"raw_{part}" if is_normed else part
                graph._add_reader(site, layer, [f"{head}.{part}" for head in heads], inputs)
            graph._add_writer("head_output", layer, heads)
            first = 0 if settings.residual else before
            if settings.mlp_width:
                read = range(first, before + 1) if settings.block == "sequential" else inputs
                graph._add_reader("mlp_input", layer, [f"L{layer}MLP"], read)
                graph._add_writer("mlp_output", layer, [f"L{layer}MLP"])
        graph._add_reader("output", layer, ["readout"], range(first, len(graph.writers)))
        return graph

    def _add_writer(self, part: str, layer: int, names: Sequence[str]) -> None:
        self.writers.append(Writer(f"layer_{layer}.{part}", layer, _extend(self.sources, names)))

    def _add_reader(self, part: str, layer: int, names: Sequence[str], writers: range) -> None:
        targets = _extend(self.targets, names)
        self.readers.append(Reader(f"layer_{layer}.{part}", layer, targets, writers))

    @property
    def is_edge(self) -> Bool[np.ndarray, "source target"]:
        found = np.zeros((len(self.sources), len(self.targets)), bool)
        for reader in self.readers:
            for at in reader.writers:
                found[self.writers[at].sources, reader.targets] = True
        return found

    def written(self, activations: Activations) -> Written:
        return [self._written_by(writer, activations) for writer in self.writers]

    def _written_by(self, writer: Writer, activations: Activations) -> Float[Array, "..."]:
        if writer.site.endswith("head_output"):
            return self.parts.written_by_heads(writer.layer, activations[writer.site])
        return activations[writer.site][None]

    def patched(self, is_patched: Bool[Array, "source target"], others: Written) -> Model:
        """The model in which each patched edge carries `others` in place of its source's output."""

        def rewire(reader: Reader, activation: Array, seen: Activations) -> Array:
            shift = jnp.zeros(())
            last = np.s_[..., -activation.shape[1] :, :]
            for writer, other in ((self.writers[at], others[at]) for at in reader.writers):
                change = other[last] - self._written_by(writer, seen)[last]
                weights = is_patched[writer.sources, reader.targets].astype(change.dtype)
                shift += jnp.einsum("st,sbpw->tbpw", weights, change)
            if reader.part not in PROJECTIONS:
                return activation + shift[0]
            return self._project(reader, seen[f"layer_{reader.layer}.input"][last][None] + shift)

        return self._with_first_edits(lambda reader: partial(rewire, reader))

    def _project(self, reader: Reader, inputs: Float[Array, "head batch position width"]) -> Array:
        """Each head's queries, keys or values, from an input of its own."""
        weights = partial(self.parts.projection, reader.layer, reader.part)
        normed = self.parts.norm("attention_norm", reader.layer)(inputs)
        return jnp.einsum("hbpw,whf->bphf", normed, weights()) + weights("bias")[None, None]

    def gradients(
        self, metric: Callable[[Model], tuple[Array, Activations]], like: Activations
    ) -> list[Float[Array, "..."]]:
        """The gradient of `metric` at each reader's inputs, over target, width, position, batch."""

        def nudged(nudges: dict[str, Array]) -> tuple[Array, Activations]:
            model = self._with_first_edits(lambda reader: lambda x, _: x + nudges[reader.site])
            return metric(replace(model, kernels=model.kernels.for_gradients()))

        zeros = {reader.site: jnp.zeros_like(like[reader.site]) for reader in self.readers}
        at_sites, activations = jax.grad(nudged, has_aux=True)(zeros)
        return [self._at_inputs(one, at_sites[one.site], activations) for one in self.readers]

    def _at_inputs(self, reader: Reader, gradient: Array, activations: Activations) -> Array:
        """Take each head's gradient back through its projection and the norm."""
        if reader.part not in PROJECTIONS:
            return gradient.T[None]
        norm = self.parts.norm("attention_norm", reader.layer)
        inputs = activations[f"layer_{reader.layer}.input"][:, -gradient.shape[1] :]
        einsum = self.model.kernels.for_pass(*gradient.shape[:2]).einsum
        scale = norm.scale(inputs)
        unit = norm.centre(inputs) * scale

        def of_head(own: Array, weights: Array) -> Array:
            back = einsum("bkf,fw->bkw", own * scale, weights.T)
            if norm.kind != "none":  # A norm ignores any change along its input.
                back -= unit * einsum("bkw,bkw->bk", back, unit)[..., None] / unit.shape[-1]
            return back.T

        weights = self.parts.folded(reader.layer, reader.part)
        return jnp.stack([*map(of_head, jnp.unstack(gradient, axis=2), weights.swapaxes(0, 1))])

    def products(self, changes: Written, gradients: Sequence[Array]) -> ByEdge:
        """For each edge, the change at its source times the gradient at its target."""
        found = jnp.zeros(self.is_edge.shape)
        for reader, gradient in zip(self.readers, gradients, strict=True):
            for at in reader.writers:
                change = changes[at][:, :, -gradient.shape[2] :].transpose(0, 3, 2, 1)
                product = jax.lax.collapse(change, 1) @ jax.lax.collapse(gradient, 1).T
                found = found.at[self.writers[at].sources, reader.targets].set(product)
        return found

    def _with_first_edits(self, function_for: Callable[[Reader], Callable]) -> Model:
        """They precede the model's own steering and edits, which so still have the last word."""
        first = [_Computed(reader.site, function_for(reader)) for reader in self.readers]
        steering = self.model.steering or (lambda _: ())
        return replace(self.model, steering=lambda batch: (*first, *steering(batch)))


def _extend(names: list[str], more: Sequence[str]) -> slice:
    names += more
    return slice(len(names) - len(more), len(names))
