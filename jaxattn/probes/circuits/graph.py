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
from jaxattn.examples import Example
from jaxattn.model import Edit, Model
from jaxattn.model.forward import current_pass
from jaxattn.probes.circuits.parts import Parts

Activations = Mapping[str, Array]
Written = list[Float[Array, "..."]]  # For each writer, over source, batch, position and width.
ByEdge = Float[Array, "source target"]
EdgeSet = Bool[Array, "source target"]
PROJECTIONS = ("query", "key", "value")
_SUMS = (".input", ".attention_output", ".mlp_input", ".output")


class Node(NamedTuple):
    """The sources that write one site, or the targets that read one: a layer's heads, or one part.

    Attributes:
        site: The name of the activation.
        layer: Its layer.
        indices: Their places among the graph's sources, or among its targets.
        writers: For targets, the graph's writers whose sum they read.
    """

    site: str
    layer: int
    indices: slice
    writers: range = range(0)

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
    """The names of a model's sources and targets, and the nodes that group them by site."""

    model: Model
    parts: Parts
    sources: list[str]
    targets: list[str]
    writers: list[Node]
    readers: list[Node]

    @classmethod
    def of(cls, model: Model, probe: str) -> "Graph":
        """Wire up the graph of a model. `probe` is the name that errors give."""
        for edit in model.edits:
            if edit.site.endswith(_SUMS) and edit.site != "layer_0.input":
                raise InputError(
                    f"After an edit of {edit.site}, the residual stream is no sum of what heads "
                    f"and MLPs write, which {probe} needs. Edit head_output or mlp_output instead."
                )
        parts = Parts.of(model, probe)
        settings = parts.settings
        graph = cls(model=model, parts=parts, sources=[], targets=[], writers=[], readers=[])
        first = 0  # The first writer whose output is still in the residual stream.
        graph._add_writer("input", 0, ["embedding"])
        for layer in range(settings.layers):
            heads = [f"L{layer}H{head}" for head in range(settings.heads)]
            before = len(graph.writers)
            inputs = range(first, before)
            for part in PROJECTIONS:
                is_normed = settings.query_key_norm != "none" and part != "value"
                site = f"raw_{part}" if is_normed else part
                graph._add_reader(site, layer, [f"{head}.{part}" for head in heads], inputs)
            graph._add_writer("head_output", layer, heads)
            if not settings.residual:
                first = before
            if settings.mlp_width:
                read = range(first, before + 1) if settings.block == "sequential" else inputs
                graph._add_reader("mlp_input", layer, [f"L{layer}MLP"], read)
                graph._add_writer("mlp_output", layer, [f"L{layer}MLP"])
        last_layer = settings.layers - 1
        graph._add_reader("output", last_layer, ["readout"], range(first, len(graph.writers)))
        return graph

    def _add_writer(self, part: str, layer: int, names: Sequence[str]) -> None:
        indices = _extend(self.sources, names)
        self.writers.append(Node(site=f"layer_{layer}.{part}", layer=layer, indices=indices))

    def _add_reader(self, part: str, layer: int, names: Sequence[str], writers: range) -> None:
        indices = _extend(self.targets, names)
        reader = Node(site=f"layer_{layer}.{part}", layer=layer, indices=indices, writers=writers)
        self.readers.append(reader)

    @property
    def is_edge(self) -> Bool[np.ndarray, "source target"]:
        """Whether each target reads each source."""
        is_edge = np.zeros((len(self.sources), len(self.targets)), bool)
        for reader in self.readers:
            for index in reader.writers:
                is_edge[self.writers[index].indices, reader.indices] = True
        return is_edge

    def written(self, activations: Activations) -> Written:
        """Return what each source adds to the residual stream."""
        return [self._written_by(writer, activations) for writer in self.writers]

    def _written_by(self, writer: Node, activations: Activations) -> Float[Array, "..."]:
        if writer.part == "head_output":
            return self.parts.written_by_heads(writer.layer, activations[writer.site])
        return activations[writer.site][None]

    def patched(self, is_patched: Bool[Array, "source target"], others: Written) -> Model:
        """Return the model in which each patched edge carries `others`, not its source's output."""

        def rewire(reader: Node, activation: Array, earlier: Activations) -> Array:
            shift = jnp.zeros(())
            last = np.s_[..., -activation.shape[1] :, :]
            for index in reader.writers:
                writer = self.writers[index]
                change = others[index][last] - self._written_by(writer, earlier)[last]
                weights = is_patched[writer.indices, reader.indices].astype(change.dtype)
                shift += jnp.einsum("st,sbpw->tbpw", weights, change)
            if reader.part not in PROJECTIONS:
                return activation + shift[0]
            inputs = earlier[f"layer_{reader.layer}.input"][last]
            return self._project(reader, inputs[None] + shift)

        return self._with_first_edits(rewire)

    def _project(self, reader: Node, inputs: Float[Array, "head batch position width"]) -> Array:
        """Compute each head's queries, keys or values, from an input of its own."""
        norm = self.parts.norm("attention_norm", reader.layer)
        kernel = self.parts.projection(reader.layer, reader.part)
        bias = self.parts.projection(reader.layer, reader.part, name="bias")
        return jnp.einsum("hbpw,whf->bphf", norm(inputs), kernel) + bias[None, None]

    def gradients(
        self, metric: Callable[[Model], tuple[Array, Activations]], like: Activations
    ) -> list[Float[Array, "..."]]:
        """Differentiate `metric` by each reader's inputs, over target, width, position, batch."""

        def nudged(nudges: dict[str, Array]) -> tuple[Array, Activations]:
            def nudge(reader: Node, activation: Array, earlier: Activations) -> Array:
                return activation + nudges[reader.site]

            model = self._with_first_edits(nudge)
            return metric(replace(model, kernels=model.kernels.for_gradients()))

        zeros = {reader.site: jnp.zeros_like(like[reader.site]) for reader in self.readers}
        by_site, activations = jax.grad(nudged, has_aux=True)(zeros)
        return [
            self._at_inputs(reader, by_site[reader.site], activations) for reader in self.readers
        ]

    def _at_inputs(self, reader: Node, gradient: Array, activations: Activations) -> Array:
        """Take each head's gradient back through its projection and the norm."""
        if reader.part not in PROJECTIONS:
            return gradient.T[None]
        batch, length = gradient.shape[:2]
        einsum = self.model.kernels.for_pass(batch, length).einsum
        norm = self.parts.norm("attention_norm", reader.layer)
        inputs = activations[f"layer_{reader.layer}.input"][:, -length:]
        scale = norm.scale(inputs)
        unit = norm.centre(inputs) * scale

        head_gradients = jnp.unstack(gradient, axis=2)
        head_kernels = self.parts.folded(reader.layer, reader.part).swapaxes(0, 1)
        by_head = []
        for head_gradient, kernel in zip(head_gradients, head_kernels, strict=True):
            back = einsum("bkf,fw->bkw", head_gradient * scale, kernel.T)
            if norm.kind != "none":  # A norm ignores any change along its input.
                along_input = einsum("bkw,bkw->bk", back, unit)
                back -= unit * along_input[..., None] / unit.shape[-1]
            by_head.append(back.T)
        return jnp.stack(by_head)

    def products(self, changes: Written, gradients: Sequence[Array]) -> ByEdge:
        """For each edge, multiply the change at its source by the gradient at its target."""
        products = jnp.zeros(self.is_edge.shape)
        for reader, gradient in zip(self.readers, gradients, strict=True):
            length = gradient.shape[2]
            for index in reader.writers:
                change = changes[index][:, :, -length:].transpose(0, 3, 2, 1)
                product = jax.lax.collapse(change, 1) @ jax.lax.collapse(gradient, 1).T
                products = products.at[self.writers[index].indices, reader.indices].set(product)
        return products

    def _with_first_edits(self, compute: Callable[[Node, Array, Activations], Array]) -> Model:
        """Replace each reader's activation by `compute(reader, activation, earlier activations)`.

        This precedes the model's own steering and edits, which so still have the last word.
        """
        first = [_Computed(reader.site, partial(compute, reader)) for reader in self.readers]

        def steering(batch: Example) -> list[Edit]:
            later = self.model.steering(batch) if self.model.steering else []
            return [*first, *later]

        return replace(self.model, steering=steering)


def _extend(names: list[str], more: Sequence[str]) -> slice:
    """Add to a list of names, and return where the new ones lie."""
    start = len(names)
    names.extend(more)
    return slice(start, len(names))
