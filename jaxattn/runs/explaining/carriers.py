"""The heads that carry a model's answer at one step, what they attend to, and their type."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import xarray as xr

from jaxattn.analysis.accounts.facts import Carrier, When
from jaxattn.analysis.heads import COMPARED, clear_as
from jaxattn.analysis.timeline import HeadScores
from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.probes import Patch, Probe, Scores
from jaxattn.probes.contract import Measurements
from jaxattn.probes.counterfactuals import counterfactuals_of
from jaxattn.runs.explaining.focus import Focus
from jaxattn.runs.explaining.parts import Undecided
from jaxattn.tasks import Task

_LEAST_SHARE = 0.1
_MOST_CARRIERS = {"before": 1, "after": 2}
_LEAST_EXCESS = 0.2  # Of attention on a target, beyond that of even attention.

Measure = Callable[[Probe, int], xr.Dataset]  # A probe's results for one model, at one step.
Head = tuple[int, int]


class PatchOwnAnswers(Patch):
    """Patching between the answers that the model gives, since a shortcut's are often wrong."""

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        last = examples.answer.shape[1]
        own = replace(examples, answer=model(examples, last=last).logits[:, -last:].argmax(-1))
        changed = counterfactuals_of(task, own, self.counterfactual)
        logits, activations = model(changed, last=last)
        said = logits[:, -last:].argmax(-1)
        differs = jnp.asarray(changed.mask) & (said != own.answer)
        return self._causal_map(
            model,
            task,
            own,
            targets=replace(changed, answer=said, mask=differs),
            replacement=lambda site, _: activations[site],
            reference=logits,
        )


class Moment(NamedTuple):
    """A step at which to look, and the conditions on the examples to look at."""

    step: int
    where: tuple[str, ...] = ()


def carrying_heads(
    measure: Measure,
    moments: Mapping[When, Moment],
    has_classes: bool,
    recorded_scores: Callable[[Head, int], HeadScores | None] = lambda head, step: None,
) -> dict[str, Any]:
    """The fields `heads` and `shares` of an account, and in `gaps` what was not found."""
    if not moments:
        raise Undecided("It is not shown to do better than guessing, so no head is said to help.")
    heads = []
    shares = {}
    missing = []
    for when, moment in moments.items():
        patch = Patch(where=moment.where, metric="loss")
        if has_classes:
            patch = (PatchOwnAnswers if when == "before" else Patch)(where=moment.where)
        by_head = measure(patch, moment.step).patch_normalised.to_series().dropna()
        by_head = by_head.sort_values(ascending=False)
        if by_head.empty:
            missing.append(f"At step {moment.step:,}, changed inputs move its answer too little.")
            continue
        shares[when] = {f"L{layer}H{head}": share for (layer, head), share in by_head.items()}
        top = by_head[by_head >= max(_LEAST_SHARE, by_head.max() / 2)][: _MOST_CARRIERS[when]]
        if top.empty:
            missing.append(f"At step {moment.step:,}, no one head carries a tenth of the answer.")
            continue

        focus = measure(Focus(where=moment.where), moment.step)
        for (layer, head), share in top.items():
            others = by_head.drop((layer, head))
            scores = recorded_scores((layer, head), moment.step)
            carrier = Carrier(
                when=when,
                step=moment.step,
                layer=layer,
                head=head,
                share=share,
                others_share=others.median() if len(others) else None,
                scores=scores or _measured_scores(measure, (layer, head), moment.step),
                **_best_target(focus.sel(layer=layer, head=head)),
            )
            heads.append(carrier)
    if not shares:
        raise Undecided(" ".join(missing))
    gaps = {"heads": " ".join(missing)} if missing else {}
    return {"heads": heads, "shares": shares, "gaps": gaps}


def _best_target(focus: xr.Dataset) -> dict[str, Any]:
    excess = (focus.focus - focus.focus_uniform).fillna(0)
    if excess.max() < _LEAST_EXCESS:
        return {"target": None, "attention": None, "attention_uniform": None}
    best = focus.isel(target=int(excess.values.argmax()))
    return {
        "target": best.target.item(),
        "attention": float(best.focus),
        "attention_uniform": float(best.focus_uniform),
    }


def _measured_scores(measure: Measure, head: Head, step: int) -> HeadScores | None:
    with suppress(InputError):  # Some models, and very short inputs, have no scores.
        return scores_of(measure(Scores(), step), head)
    return None


def scores_of(results: xr.Dataset, head: Head) -> HeadScores | None:
    """One head's scores and their control, if the results have them."""
    if "clearance" not in results:
        return None
    own = results.sel(layer=head[0], head=head[1])
    scores = {name: float(own[name]) for name in COMPARED}
    if not np.isfinite(list(scores.values())).all():
        return None
    return HeadScores(
        layer=head[0], head=head[1], clear_as=clear_as(float(own.clearance)), **scores
    )
