"""Causal maps: replace one cell of an activation at a time, and see what the answer does."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Edit, Model
from jaxattn.probes.behaviour import gives_answer
from jaxattn.probes.contract import Labelled, Measurements
from jaxattn.probes.counterfactuals import (
    counterfactuals_of,
    counting_only,
    has_answer,
    map_over_examples,
    other_examples,
)
from jaxattn.probes.metrics import Logits, MetricProbe
from jaxattn.probes.noise import clear_gap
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

_MOST_RESTARTS = 3  # The layers from which a rerun may start. Each one is compiled apart.
_HELD = (".input", ".head_output")


class _CausalMap(NamedTuple):
    """The results of a map, as means over the examples that count.

    Attributes:
        effect: The change in the metric when each cell is replaced.
        normalised: That change over the reference's on the same examples, or NaN if that is noise.
        target_share: The share of answers that are the target's when each cell is replaced.
        gap: The change in the metric under the reference.
        clean_target_share: The share of answers that are the target's when nothing is replaced.
    """

    effect: Labelled
    normalised: Labelled
    target_share: Labelled
    gap: Float[Array, ""]
    clean_target_share: Float[Array, ""]


class _Intervention(MetricProbe):
    """A probe that replaces one cell of an activation at a time, and reruns the model for each.

    A cell is one entry of the map that results, such as one head of one layer.

    Attributes:
        site: The activation to replace: a name such as `head_output` for that site in each layer in
            turn, or one such as `layer_1.pattern` for a single layer. `embedding` and `final` count
            as layer 0.
        by: The map's axes after `layer`: any of `head`, `position` and `role`, where a position of
            logits or patterns is a query. If it is not set, it is `head`, or `position` for a site
            without heads.
        at: The name of one of the task's roles, whose positions are then the only ones replaced. If
            it is not set, all positions but padding are.
        subspace: Vectors along the site's last axis, whose span is then all that is replaced: h
            becomes `h + U U^T (h' - h)`, for an orthonormal basis U of the span. If it is not set,
            all directions are replaced.
    """

    site: str = "head_output"
    by: Axis | tuple[Axis, ...] | None = None
    at: str | None = None
    subspace: tuple[tuple[float, ...], ...] | None = None

    def _causal_map(
        self,
        model: Model,
        task: Task,
        examples: Example,
        targets: Example,
        replacement: Callable[[str, Array], Array],
        reference: Logits | None = None,
    ) -> _CausalMap:
        """Replace each cell in turn by its part of `replacement(site, activation)`.

        Effects are normalised by the effect of the `reference` logits, or if there are none, by
        that of replacing every cell at once.
        """
        last = examples.answer.shape[1]
        clean = model(examples, last=last)
        sites = sites_named(self.site, clean.activations)
        originals = clean.activations
        basis = self._basis()
        values = {
            site: jnp.broadcast_to(replacement(site, originals[site]), originals[site].shape)
            for site in sites.values()
        }
        cells = self._cells(model, task, examples, sites, next(iter(values.items())))

        def logits_with_edit(cell: tuple[Array, Array, Array], among: slice) -> Logits:
            """Of a cell that lies `among` these sites. All that comes before is not rerun."""
            layers, positions, heads = cell
            names = list(values)[among]
            earlier = list(originals)[: list(originals).index(names[0]) + 1]
            edits = [Edit(site, originals[site]) for site in earlier if site.endswith(_HELD)] + [
                Edit(
                    site,
                    values[site],
                    chosen & mask_of(site, values[site], positions, heads),
                    basis,
                )
                for chosen, site in zip(layers[among], names, strict=True)
            ]
            return model(examples, edits=edits, last=last).logits

        before = self._metric(task, clean.logits, examples, targets)

        def summary(logits: Logits, is_counted: Bool[Array, " batch"]) -> tuple[Array, Array]:
            after = self._metric(task, logits, examples, targets)
            hits = gives_answer(task, logits, targets.answer, targets)
            return (after - before).mean(where=is_counted), hits.mean(where=is_counted)

        def one_cell(cell: tuple[Array, Array, Array], among: slice) -> tuple[Array, Array, Array]:
            # Not every example has every role.
            is_counted = has_answer(targets) & cell[1].any(axis=1)
            effect, hits = summary(logits_with_edit(cell, among), is_counted)
            return effect, effect / clear_gap(before, reference_metric, is_counted), hits

        masks = cells.layers, cells.positions, cells.heads
        every_cell = masks[0].any(axis=0), masks[1].any(axis=0), masks[2].any(axis=0)
        reference_logits = (
            logits_with_edit(every_cell, slice(None)) if reference is None else reference
        )
        reference_metric = self._metric(task, reference_logits, examples, targets)
        found = []
        per_layer = len(cells.layers) // len(sites)
        for part in np.array_split(range(len(sites)), min(len(sites), _MOST_RESTARTS)):
            among = slice(part[0], part[-1] + 1)
            own = tuple(mask[among.start * per_layer : among.stop * per_layer] for mask in masks)
            found.append(jax.lax.map(partial(one_cell, among=among), own))
        effect, normalised, hits = (
            Labelled(cells.shaped(jnp.concatenate(parts)), list(cells.labels), cells.labels)
            for parts in zip(*found, strict=True)
        )
        gap = summary(reference_logits, has_answer(targets))[0]
        clean_target_share = summary(clean.logits, has_answer(targets))[1]
        return _CausalMap(effect, normalised, hits, gap, clean_target_share)

    def _cells(
        self,
        model: Model,
        task: Task,
        examples: Example,
        sites: dict[int, str],
        first: tuple[str, Array],
    ) -> Cells:
        has_heads = first[1].ndim == 4
        by = [self.by] if isinstance(self.by, str) else self.by
        by = ["head" if has_heads else "position"] if by is None else list(dict.fromkeys(by))
        if "head" in by and not has_heads:
            raise InputError(f"The site {self.site} has no heads. Set by=position or by=role.")
        roles = map_over_examples(task.roles, examples)
        within = role_positions(roles, self.at) if self.at else unpadded(model, examples)
        heads = by_position(*first).shape[2] if has_heads else 1
        return Cells.cut(by, list(sites), heads, roles, within)

    def _basis(self) -> Float[np.ndarray, "feature rank"] | None:
        if self.subspace is None:
            return None
        if len({len(vector) for vector in self.subspace}) != 1:
            raise InputError("subspace needs one vector or more, all of the same length.")
        from scipy.linalg import orth  # It is slow to import.

        return orth(np.transpose(self.subspace), rcond=1e-6).astype(np.float32)


class Patch(_Intervention):
    """Activation patching: copy each part of an activation in turn from a counterfactual input.

    The model is run on each example and on a changed copy that has another answer. Then it is rerun
    on the example once for each cell of the map, such as a head of a layer, with that cell's
    activation taken from the run on the copy. A cell that carries the change moves the answer to
    the copy's. The results are:

    - `patch_effect`: for each cell, the mean change in the metric.
    - `patch_gap`: the mean change when the whole input is the counterfactual.
    - `patch_normalised`: each cell's effect over the gap on the same examples. It is NaN where that
      gap is within 3 standard errors of zero, as it is early in training.
    - `patch_moved`: for each cell, the share of answers that are now the counterfactual's.
    - `unpatched_moved`: that share without any patch.
    - `patch_examples`: how many examples count, which are those whose counterfactual could be made
      and has another answer.

    Attributes:
        counterfactual: The name of one of the task's counterfactuals, or `other_example`, which
            every task has, for the next example of the same length. If it is not set, it is the
            task's first.
    """

    name = "patch"
    counterfactual: str | None = None
    metric: Literal["logit_difference", "loss", "accuracy"] = "logit_difference"

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        counterfactuals = counterfactuals_of(task, examples, self.counterfactual)
        logits, activations = model(counterfactuals, last=examples.answer.shape[1])
        results = self._causal_map(
            model, task, examples, counterfactuals, lambda site, _: activations[site], logits
        )
        return {
            "patch_effect": results.effect,
            "patch_normalised": results.normalised,
            "patch_moved": results.target_share,
            "patch_gap": results.gap,
            "unpatched_moved": results.clean_target_share,
            "patch_examples": has_answer(counterfactuals).sum(),
        }


class Ablate(_Intervention):
    """Ablation: remove each part of an activation in turn, and measure the damage.

    The model is rerun once for each cell of the map, such as a head of a layer, with that cell's
    activation replaced from `source`. The results are:

    - `ablation_effect`: for each cell, the mean change in the metric.
    - `ablation_gap`: the mean change when every cell is ablated at once.
    - `ablation_normalised`: each cell's effect over the gap on the same examples. It is NaN where
      that gap is within 3 standard errors of zero.
    - `ablation_accuracy`: for each cell, the accuracy that is left.
    - `unablated_accuracy`: the accuracy without any ablation.
    - `ablation_examples`: how many examples count.

    Attributes:
        source: What replaces the activation: `zero`, its `mean` over the examples that reach each
            position, or with `resample`, its value in the next example of the same length. An
            example that would get its own value back, for want of another, does not count.
        metric: The quantity whose change is measured: the `loss` or the `accuracy` on the original
            answer.
    """

    name = "ablate"
    source: Literal["zero", "mean", "resample"] = "mean"
    metric: Literal["loss", "accuracy"] = "loss"

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        is_present = unpadded(model, examples) & has_answer(examples)[:, None]
        if self.source == "resample":
            donors = other_examples(examples)
            examples = counting_only(examples, has_answer(donors))
        elif self.source == "mean":
            is_shared = is_present.sum(axis=0) > 1
            examples = counting_only(examples, is_shared[examples.query_positions()])

        def replacement(site: str, clean: Array) -> Array:
            if self.source == "resample":
                return model(donors, last=examples.answer.shape[1]).activations[site]
            rows = by_position(site, clean)
            present = is_present[:, -rows.shape[1] :]
            shares = present / jnp.maximum(present.sum(axis=0, keepdims=True), 1)
            mean = jnp.einsum("bp,bp...->p...", shares, rows)[None]
            return by_position(site, mean) * (self.source == "mean")

        results = self._causal_map(model, task, examples, examples, replacement)
        return {
            "ablation_effect": results.effect,
            "ablation_normalised": results.normalised,
            "ablation_accuracy": results.target_share,
            "ablation_gap": results.gap,
            "unablated_accuracy": results.clean_target_share,
            "ablation_examples": has_answer(examples).sum(),
        }
