"""Causal maps: replace one cell of an activation at a time, and see what the answer does."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy.linalg import orth

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Edit, Model
from jaxattn.probes.behaviour import example_losses, gives_answer
from jaxattn.probes.contract import Labelled, Measurements
from jaxattn.probes.counterfactuals import (
    SelectiveProbe,
    counterfactuals_of,
    has_answer,
    map_over_examples,
    other_examples,
)
from jaxattn.probes.sites import (
    Axis,
    Cells,
    by_position,
    mask_of,
    role_positions,
    sites_named,
    unpadded,
)
from jaxattn.tasks import Task

Logits = Float[Array, "batch answer output"]


class _Outcome(NamedTuple):
    """Means over the examples that count, for each cell."""

    effect: Labelled
    normalised: Labelled
    gives_target: Labelled
    gap: Float[Array, ""]
    gave_target: Float[Array, ""]


class _Intervention(SelectiveProbe):
    """
    Attributes:
        site: Such as `head_output`, in each layer in turn, or `layer_1.head_output` alone.
        by: The map's axes after `layer`. By default `head`, if the site has heads, or `position`.
        at: A role. Only its positions are touched.
        subspace: Vectors that span the only directions to be replaced, along the site's last axis.
    """

    site: str = "head_output"
    by: Axis | tuple[Axis, ...] | None = None
    at: str | None = None
    subspace: tuple[tuple[float, ...], ...] | None = None
    metric: Literal["logit_difference", "loss", "accuracy"]

    def per_example(
        self, task: Task, logits: Logits, examples: Example, targets: Example
    ) -> Float[Array, " batch"]:
        """The metric. Override it for your own. `targets` are the counterfactuals, if any."""
        if self.metric == "loss":
            return example_losses(task, logits, examples)
        if self.metric == "accuracy":
            return gives_answer(task, logits, examples.answer, examples).astype(jnp.float32)
        if examples.answer.dtype.kind == "f":
            raise InputError(f"Task {task.name} has no classes to compare. Set metric=loss.")
        new, old = (jax.nn.one_hot(one.answer, logits.shape[-1]) for one in (targets, examples))
        return jnp.sum(logits * (new - old) * jnp.asarray(targets.mask)[..., None], axis=(1, 2))

    def _map(
        self,
        model: Model,
        task: Task,
        examples: Example,
        targets: Example,
        replacement: Callable[[str, Array], Array],
        reference: Logits | None = None,
    ) -> _Outcome:
        """Effects are normalised by that of `reference`, or else of replacing every cell."""
        last = examples.answer.shape[1]
        clean = model(examples, last=last)
        sites = sites_named(self.site, clean.activations)
        seen, basis = clean.activations, self._basis()
        values = {
            site: jnp.broadcast_to(replacement(site, seen[site]), seen[site].shape)
            for site in sites.values()
        }
        cells = self._cells(task, examples, sites, next(iter(values.items())))

        def edited(cell: tuple[Array, Array, Array]) -> Logits:
            layers, positions, heads = cell
            edits = [
                Edit(site, value, chosen & mask_of(site, value, positions, heads), basis)
                for chosen, (site, value) in zip(layers, values.items(), strict=True)
            ]
            return model(examples, edits=edits, last=last).logits

        def summary(logits: Logits, among: Bool[Array, " batch"]) -> tuple[Array, Array]:
            after, before = (
                self._metric(task, x, examples, targets) for x in (logits, clean.logits)
            )
            hits = gives_answer(task, logits, targets.answer, targets)
            return (after - before).mean(where=among), hits.mean(where=among)

        def one_cell(cell: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            among = has_answer(targets) & cell[1].any(axis=1)  # Not every example has every role.
            effect, hits = summary(edited(cell), among)
            return effect, effect / summary(whole, among)[0], hits

        masks = cells.layers, cells.positions, cells.heads
        every_cell = masks[0].any(axis=0), masks[1].any(axis=0), masks[2].any(axis=0)
        whole = edited(every_cell) if reference is None else reference
        effect, normalised, hits = (
            Labelled(cells.shaped(found), list(cells.labels), cells.labels)
            for found in jax.lax.map(one_cell, masks)
        )
        gap, gave_target = (
            summary(whole, has_answer(targets))[0],
            summary(clean.logits, has_answer(targets))[1],
        )
        return _Outcome(effect, normalised, hits, gap, gave_target)

    def _metric(self, task: Task, logits: Logits, examples: Example, targets: Example) -> Array:
        values = self.per_example(task, logits, examples, targets)
        if jnp.shape(values) != (len(examples),):
            raise InputError(
                f"Probe {self.name}: per_example must give one value for each of {len(examples)} "
                f"examples, not the shape {jnp.shape(values)}."
            )
        return values

    def _cells(
        self, task: Task, examples: Example, sites: dict[int, str], first: tuple[str, Array]
    ) -> Cells:
        has_heads = first[1].ndim == 4
        by = [self.by] if isinstance(self.by, str) else self.by
        by = ["head" if has_heads else "position"] if by is None else list(dict.fromkeys(by))
        if "head" in by and not has_heads:
            raise InputError(f"The site {self.site} has no heads. Set by=position or by=role.")
        roles = map_over_examples(task.roles, examples)
        within = role_positions(roles, self.at) if self.at else unpadded(examples)
        heads = by_position(*first).shape[2] if has_heads else 1
        return Cells.cut(by, list(sites), heads, roles, within)

    def _basis(self) -> Float[np.ndarray, "feature rank"] | None:
        if self.subspace is None:
            return None
        if len({len(vector) for vector in self.subspace}) != 1:
            raise InputError("subspace needs one vector or more, all of the same length.")
        return orth(np.transpose(self.subspace), rcond=1e-6).astype(np.float32)


class Patch(_Intervention):
    """Copy each cell from a counterfactual run into the original one.

    `patch_effect` is the change in the metric, and `patch_normalised` that over `patch_gap`, the
    change that the whole counterfactual makes. `patch_moved` is the share of answers that become
    the counterfactual's, and `unpatched_moved` the share that already were.

    Attributes:
        counterfactual: One of the task's kinds. By default, its first.
        metric: `logit_difference` is the logit of the new answer less that of the old.
    """

    name = "patch"
    counterfactual: str | None = None
    metric: Literal["logit_difference", "loss", "accuracy"] = "logit_difference"

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        changed = counterfactuals_of(task, examples, self.counterfactual)
        logits, activations = model(changed, last=examples.answer.shape[1])
        found = self._map(model, task, examples, changed, lambda site, _: activations[site], logits)
        return {
            "patch_effect": found.effect,
            "patch_normalised": found.normalised,
            "patch_moved": found.gives_target,
            "patch_gap": found.gap,
            "unpatched_moved": found.gave_target,
            "patch_examples": has_answer(changed).sum(),
        }


class Ablate(_Intervention):
    """Replace each cell by zero, by its mean over the examples, or by its value in another example.

    `ablation_effect` is the change in the metric, and `ablation_normalised` that over
    `ablation_gap`, the change when every cell is ablated at once. `ablation_accuracy` is what is
    left of `unablated_accuracy`.
    """

    name = "ablate"
    source: Literal["zero", "mean", "resample"] = "mean"
    metric: Literal["loss", "accuracy"] = "loss"

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        if self.source == "resample":
            donors = other_examples(examples)
            examples = replace(
                examples, mask=has_answer(donors)[:, None] & jnp.asarray(examples.mask)
            )

        def replacement(site: str, clean: Array) -> Array:
            if self.source == "resample":
                return model(donors, last=examples.answer.shape[1]).activations[site]
            rows = by_position(site, clean)
            present = (unpadded(examples) & has_answer(examples)[:, None])[:, -rows.shape[1] :]
            shares = present / jnp.maximum(present.sum(axis=0, keepdims=True), 1)
            mean = jnp.einsum("bp,bp...->p...", shares, rows)[None]
            return by_position(site, mean) * (self.source == "mean")

        found = self._map(model, task, examples, examples, replacement)
        return {
            "ablation_effect": found.effect,
            "ablation_normalised": found.normalised,
            "ablation_accuracy": found.gives_target,
            "ablation_gap": found.gap,
            "unablated_accuracy": found.gave_target,
            "ablation_examples": has_answer(examples).sum(),
        }
