"""Causal maps: replace one cell of an activation at a time, and see what the answer does."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Edit, Model
from jaxattn.probes.behaviour import gives_answer
from jaxattn.probes.contract import Measurements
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
    # The names of the results: their prefix, and those of the share of answers that are the
    # target's, with each cell replaced and with none.
    _prefix: ClassVar[str]
    _share_name: ClassVar[str]
    _clean_share_name: ClassVar[str]

    def _causal_map(
        self,
        model: Model,
        task: Task,
        examples: Example,
        targets: Example,
        replacement: Callable[[str, Array], Array],
        reference: Logits | None = None,
    ) -> Measurements:
        """Replace each cell in turn by its part of `replacement(site, activation)`.

        Effects are normalised by the effect of the `reference` logits, or if there are none, by
        that of replacing every cell at once.
        """
        last = examples.answer.shape[1]
        clean = model(examples, last=last)
        originals = clean.activations
        sites = sites_named(self.site, originals)
        names = list(sites.values())
        basis = self._basis()
        values = {
            site: jnp.broadcast_to(replacement(site, originals[site]), originals[site].shape)
            for site in names
        }
        cells = self._cells(model, task, examples, sites, originals)

        def logits_with_edit(cell: tuple[Array, Array, Array], among: slice) -> Logits:
            """Replace a cell that lies `among` these sites. What precedes them is not rerun."""
            layers, positions, heads = cell
            edits = _held_up_to(names[among][0], originals)
            for is_chosen, site in zip(layers[among], names[among], strict=True):
                mask = is_chosen & mask_of(site, values[site], positions, heads)
                edits.append(Edit(site, values[site], mask=mask, basis=basis))
            return model(examples, edits=edits, last=last).logits

        if reference is None:
            every_cell = (
                cells.layers.any(axis=0),
                cells.positions.any(axis=0),
                cells.heads.any(axis=0),
            )
            reference = logits_with_edit(every_cell, among=slice(None))
        before = self._metric(task, clean.logits, examples, targets)
        reference_metric = self._metric(task, reference, examples, targets)

        def target_share(logits: Logits, is_counted: Bool[Array, " batch"]) -> Float[Array, ""]:
            return gives_answer(task, logits, targets.answer, targets).mean(where=is_counted)

        def of_cell(cell: tuple[Array, Array, Array], among: slice) -> tuple[Array, Array, Array]:
            _, positions, _ = cell
            # Not every example has every role.
            is_counted = has_answer(targets) & positions.any(axis=1)
            logits = logits_with_edit(cell, among)
            after = self._metric(task, logits, examples, targets)
            effect = (after - before).mean(where=is_counted)
            gap = clear_gap(before, reference_metric, is_counted)
            return effect, effect / gap, target_share(logits, is_counted)

        chunks = []
        cells_per_layer = len(cells.layers) // len(sites)
        for indices in np.array_split(range(len(sites)), min(len(sites), _MOST_RESTARTS)):
            among = slice(indices[0], indices[-1] + 1)
            rows = slice(among.start * cells_per_layer, among.stop * cells_per_layer)
            masks = (cells.layers[rows], cells.positions[rows], cells.heads[rows])
            chunks.append(jax.lax.map(partial(of_cell, among=among), masks))
        effects, normalised, shares = zip(*chunks, strict=True)

        is_counted = has_answer(targets)
        return {
            f"{self._prefix}_effect": cells.labelled(jnp.concatenate(effects)),
            f"{self._prefix}_normalised": cells.labelled(jnp.concatenate(normalised)),
            self._share_name: cells.labelled(jnp.concatenate(shares)),
            f"{self._prefix}_gap": (reference_metric - before).mean(where=is_counted),
            self._clean_share_name: target_share(clean.logits, is_counted),
            f"{self._prefix}_examples": is_counted.sum(),
        }

    def _cells(
        self,
        model: Model,
        task: Task,
        examples: Example,
        sites: dict[int, str],
        activations: dict[str, Array],
    ) -> Cells:
        site = next(iter(sites.values()))
        has_heads = activations[site].ndim == 4
        by: list[Axis]
        if self.by is None:
            by = ["head" if has_heads else "position"]
        elif isinstance(self.by, str):
            by = [self.by]
        else:
            by = list(dict.fromkeys(self.by))
        if "head" in by and not has_heads:
            raise InputError(f"The site {self.site} has no heads. Set by=position or by=role.")
        roles = map_over_examples(task.roles, examples)
        within = role_positions(roles, self.at) if self.at else unpadded(model, examples)
        heads = by_position(site, activations[site]).shape[2] if has_heads else 1
        return Cells.cut(by, layers=list(sites), heads=heads, roles=roles, within=within)

    def _basis(self) -> Float[np.ndarray, "feature rank"] | None:
        if self.subspace is None:
            return None
        if len({len(vector) for vector in self.subspace}) != 1:
            raise InputError("subspace needs one vector or more, all of the same length.")
        from scipy.linalg import orth  # It is slow to import.

        return orth(np.transpose(self.subspace), rcond=1e-6).astype(np.float32)


def _held_up_to(first_edited: str, activations: dict[str, Array]) -> list[Edit]:
    """Hold the layers up to a site at their known values, so that XLA drops their computation."""
    edits = []
    for site, activation in activations.items():
        if site.endswith(_HELD):
            edits.append(Edit(site, activation))
        if site == first_edited:
            break
    return edits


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
    _prefix: ClassVar[str] = "patch"
    _share_name: ClassVar[str] = "patch_moved"
    _clean_share_name: ClassVar[str] = "unpatched_moved"

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        counterfactuals = counterfactuals_of(task, examples, self.counterfactual)
        logits, activations = model(counterfactuals, last=examples.answer.shape[1])
        return self._causal_map(
            model,
            task,
            examples,
            targets=counterfactuals,
            replacement=lambda site, _: activations[site],
            reference=logits,
        )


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
    _prefix: ClassVar[str] = "ablation"
    _share_name: ClassVar[str] = "ablation_accuracy"
    _clean_share_name: ClassVar[str] = "unablated_accuracy"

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
            return by_position(site, mean if self.source == "mean" else jnp.zeros_like(mean))

        return self._causal_map(model, task, examples, targets=examples, replacement=replacement)
