"""The field's two best-known transitions: grokking, and the forming of induction heads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

import jaxattn
from jaxattn import probes, report
from jaxattn.report.style import colour
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study, at_the_end, median, trained_and_untrained

SEEDS = 3
DECAY = "train.weight_decay"
SHARE = "task.train_share"
FITS = 0.99  # The training accuracy from which a member fits its examples.
CURVATURE_STEPS = 24
TOP_FREQUENCIES = 4
ONE_HEAD = {"model.heads": 1, "train.steps": 2400, "checkpoint.every": 10}
HIDDEN = -1e4  # A bias under which a key gets no attention.


def conduct(study: Study) -> None:
    run = study.train("grokking", {"evaluate.probes": ["weight_norms"]}, seeds=SEEDS)
    varied = [{DECAY: [0.5, 2]}, {SHARE: [0.4, 0.7, 0.9]}]
    changes = {"sweep": varied, "evaluate.probes": [], "checkpoint.every": 50}
    others = study.train("grokking", changes, seeds=SEEDS, label="grokking-varied")
    grokking(study.on(Finding.GROKKING), run, others)
    decay_and_share(study.on(Finding.GROKKING), run, others)
    through_grokking(study.on(Finding.GROKKING), run)

    recall = study.train("induction", {}, seeds=SEEDS)
    narrow = study.train("induction", ONE_HEAD, seeds=SEEDS, label="induction-one-head")
    for size, model in {"four heads a layer": recall, "one head a layer": narrow}.items():
        induction_heads(study.on(Finding.INDUCTION_HEADS), model, size)
        previous_token_heads(study.on(Finding.INDUCTION_HEADS), model, size)
    study.draw("induction", report.plot_overview(recall.metrics, recall.phases()))
    # A previous-token head does its work at a label, and an induction head at the query.
    on_kinds = study.on(Finding.INDUCTION_KINDS)
    head_kind(on_kinds, recall, "previous_token", layer=0, query=-2, kind="positional")
    head_kind(on_kinds, recall, "induction", layer=1, query=-1, kind="symbolic")


def members_with(run: jaxattn.Run, key: str, value: float) -> list[int]:
    section, name = key.split(".")
    members = range(len(run.members))
    return [member for member in members if run.member_settings(member)[section][name] == value]


def share_that_grok(timelines: Sequence[jaxattn.Timeline]) -> float:
    groks = []
    for timeline in timelines:
        names = [phase.name for phase in timeline.phases]
        groks.append("memorised" in names and names[-1] == "systematic")
    return float(np.mean(groks))


def share_that_memorise(timelines: Sequence[jaxattn.Timeline]) -> float:
    return float(np.mean([timeline.outcome == "memorised" for timeline in timelines]))


def transition_steps(run: jaxattn.Run, members: Sequence[int]) -> np.ndarray:
    """Return the step at which each member turns systematic, or infinity."""
    timelines = run.phases()
    return np.array([timelines[member].transition_step or np.inf for member in members])


def fitting_steps(run: jaxattn.Run, members: Sequence[int]) -> np.ndarray:
    """Return the step at which each member first fits its training examples, or infinity."""
    fits = run.metrics.train_accuracy.sel(member=members) >= FITS
    first = fits.step.where(fits).min("step")
    return first.fillna(np.inf).values


def delay(run: jaxattn.Run, members: Sequence[int]) -> float:
    """Return the median of the transition step over the fitting step. Never turning counts as 0."""
    steps = zip(transition_steps(run, members), fitting_steps(run, members), strict=True)
    ratios = [turned / fitted if turned < np.inf else 0 for turned, fitted in steps]
    return float(np.median(ratios))


def grokking(study: Study, run: jaxattn.Run, others: jaxattn.Run) -> None:
    timelines = run.phases()
    decayed = [timelines[member] for member in members_with(run, DECAY, 1)]
    free = [timelines[member] for member in members_with(run, DECAY, 0)]
    claim = "1. Decay 1: share of seeds that go through memorised to systematic"
    study.check(claim, share_that_grok(decayed), ">", 0.5, {"decay 0": share_that_grok(free)})

    claim = "1. Decay 1: the transition step / the step that fits the training set"
    control = {"trained on 90% of the table": delay(others, members_with(others, SHARE, 0.9))}
    study.check(claim, delay(run, members_with(run, DECAY, 1)), ">=", 3, control)

    claim = "2. Decay 0: share of seeds that end memorised"
    control = {"decay 1": share_that_memorise(decayed)}
    study.check(claim, share_that_memorise(free), ">", 0.5, control)
    study.draw("grokking", report.plot_overview(run.metrics, [decayed[0], free[0]]))


def decay_and_share(study: Study, run: jaxattn.Run, others: jaxattn.Run) -> None:
    by_decay = {
        0: (run, members_with(run, DECAY, 0)),
        0.5: (others, members_with(others, DECAY, 0.5)),
        1: (run, members_with(run, DECAY, 1)),
        2: (others, members_with(others, DECAY, 2)),
    }
    by_share = {
        0.4: (others, members_with(others, SHARE, 0.4)),
        0.5: by_decay[1],
        0.7: (others, members_with(others, SHARE, 0.7)),
        0.9: (others, members_with(others, SHARE, 0.9)),
    }
    figure, axes = report.panels(1, 2)
    steps_by_setting(study, "weight decay", by_decay, run.steps[-1], axes[0])
    steps_by_setting(study, "train share", by_share, run.steps[-1], axes[1])
    axes[1].legend(handles=axes[1].lines[:3], frameon=False, fontsize="small")
    study.draw("decay-and-share", figure)


def steps_by_setting(
    study: Study,
    setting: str,
    seeds_by_value: dict[float, tuple[jaxattn.Run, list[int]]],
    last_step: int,
    ax: Axes,
) -> None:
    """Report and draw when the members at each value of a setting fit, and when they turn."""
    median_turns = {}
    median_fits = {}
    for value, (run, members) in seeds_by_value.items():
        turned = transition_steps(run, members)
        fitted = fitting_steps(run, members)
        median_turns[f"{setting} {value}"] = np.median(turned)
        median_fits[f"{setting} {value}"] = np.median(fitted)
        x = [value] * len(members)
        censored = np.where(np.isinf(turned), last_step, np.nan)
        ax.plot(x, turned, "o", color=colour(0), label="turns systematic")
        ax.plot(x, censored, "^", color=colour(0), mfc="white", label="not by then")
        ax.plot(x, fitted, "s", color=colour(1), label="fits its examples")
    ax.set(xlabel=setting, ylabel="step", yscale="log", xticks=list(seeds_by_value))
    study.report(f"6. Transition step by {setting} (inf is not by the end)", median_turns)
    study.report(f"6. Step that fits the training set, by {setting}", median_fits)


def fourier_shares(run: jaxattn.Run, member: int, steps: Sequence[int]) -> xr.DataArray:
    """Return each frequency's share of the variance of the residues' embeddings."""
    tables = np.stack([run.params(step, member)["tokens"]["embedding"][:-1] for step in steps])
    coefficients = np.fft.rfft(tables, axis=1)[:, 1:]
    power = np.square(abs(coefficients)).sum(axis=-1)
    shares = power / power.sum(axis=1, keepdims=True)
    coords = {"step": list(steps), "frequency": 1 + np.arange(power.shape[1])}
    return xr.DataArray(shares, coords, name="share of variance").T


def through_grokking(study: Study, run: jaxattn.Run) -> None:
    evaluated = run.metrics.step.values
    picks = np.linspace(0, len(evaluated) - 1, CURVATURE_STEPS).astype(int)
    steps = np.unique(evaluated[picks])
    firsts = {f"decay {decay}": members_with(run, DECAY, decay)[0] for decay in (1, 0)}
    curvature = run.replay(probes.Sharpness(), steps, firsts.values())
    spectra = {name: fourier_shares(run, member, steps.tolist()) for name, member in firsts.items()}
    largest_share = max(float(spectrum.max()) for spectrum in spectra.values())

    figure, axes = report.panels(2, 4)
    courses = {}
    for (name, member), row in zip(firsts.items(), axes, strict=True):
        timeline = run.phases()[member]
        report.plot_behaviour(run.metrics, timeline, row[0])
        report.plot_result(run.metrics, timeline, "total_weight_norm", row[1])
        report.plot_result(curvature, timeline, "sharpness", row[2])
        report.plot_map(spectra[name], (0, largest_share), row[3])
        row[0].set_title(name)
        row[2].set_yscale("log")
        top_share = np.sort(spectra[name], axis=0)[-TOP_FREQUENCIES:].sum(axis=0)
        courses[name] = {
            "weight norm": run.metrics.total_weight_norm.sel(member=member),
            "sharpness": curvature.sharpness.sel(member=member),
            "the sharpness's error": curvature.sharpness_error.sel(member=member),
            f"share of the embedding's variance in {TOP_FREQUENCIES} frequencies": top_share,
        }
    study.draw("through-grokking", figure)

    for quantity, decayed in courses["decay 1"].items():
        free = courses["decay 0"][quantity]
        control = {"untrained": free[0], "decay 0": free[-1]}
        study.report(f"6. First seed, at the end: {quantity}", {"decay 1": decayed[-1]}, control)


def induction_heads(study: Study, run: jaxattn.Run, size: str) -> None:
    metrics = run.metrics
    accuracy = median(metrics.accuracy.sel(step=run.steps[-1]))
    guessing = {"guessing among the context's labels": run.examples.chance}
    study.check(f"3. Recall, {size}: accuracy", accuracy, ">=", 0.99, guessing, role="premise")
    best = metrics.induction.sel(layer=1).max("head")
    trained, untrained = trained_and_untrained(median(best))
    study.check(f"3. The best induction score in layer 1, {size}", trained, ">=", 0.7, untrained)


def share_lost(run: jaxattn.Run, heads: Sequence[np.ndarray], steering: dict[str, Any]) -> float:
    """Return the median share of accuracy that is lost if each member's `heads` are steered."""
    last = run.steps[-1]
    shares = []
    for member, of_layer_0 in enumerate(heads):
        whole = run.metrics.accuracy.sel(member=member, step=last).item()
        if not len(of_layer_0) or not whole:
            shares.append(0.0)
            continue
        steered = {"train.steering": [steering | {"heads": [[0, int(one)] for one in of_layer_0]}]}
        left = run.replay("accuracy", [last], [member], overrides=steered).accuracy.item()
        shares.append(1 - left / whole)
    return float(np.median(shares))


def previous_token_heads(study: Study, run: jaxattn.Run, size: str) -> None:
    """Those are the heads of layer 0 that score above every untrained head."""
    scores = run.metrics.previous_token.sel(layer=0)
    is_above = scores.isel(step=-1) > scores.isel(step=0).max()
    above = [np.flatnonzero(heads) for heads in is_above.values]
    others = [np.flatnonzero(~heads) for heads in is_above.values]
    claim = f"4. Share of the accuracy lost, {size}, if the previous-token heads"

    ablate = {"name": "ablate"}
    control = {"the layer's other heads, if it has any": share_lost(run, others, ablate)}
    study.check(f"{claim} are ablated", share_lost(run, above, ablate), ">=", 0.5, control)
    # Ablating a whole layer is fatal whatever it does. Hiding one key is not.
    hide = {"name": "bias", "strength": HIDDEN}
    control = {"the token before it": share_lost(run, above, hide | {"offset": 2})}
    lost = share_lost(run, above, hide | {"offset": 1})
    study.check(f"{claim} cannot see the previous token", lost, ">=", 0.5, control)

    lowest, untrained = trained_and_untrained(median(scores.min("head")))
    figures = {"heads above the untrained": median(is_above.sum("head")), "lowest score": lowest}
    study.report(f"4. Previous-token scores in layer 0, {size}", figures, untrained)


def head_kind(
    study: Study, run: jaxattn.Run, name: str, *, layer: int, query: int, kind: str
) -> None:
    """Check that the head of `layer` that is highest in the result `name` leans toward `kind`."""
    other = "symbolic" if kind == "positional" else "positional"
    strengths = run.metrics[name].isel(step=-1, drop=True).sel(layer=layer)
    scores = at_the_end(run, probes.Scores(query=query)).isel(layer=layer)
    scores = scores.isel(head=strengths.argmax("head"))
    lean = scores[kind] - scores[other]
    shuffled = scores[f"{kind}_shuffled"] - scores[f"{other}_shuffled"]
    claim = f"5. The strongest {name.replace('_', '-')} head"
    study.check(
        f"{claim}: {kind} - {other}", lean.median(), ">", 0, {"shuffled": shuffled.median()}
    )
    study.report(f"{claim}: {kind} - {other}, by seed", lean)
    study.report(f"{claim}: its clearance of that control", {"median": scores.clearance.median()})
