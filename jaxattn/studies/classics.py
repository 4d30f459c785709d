"""The field's two best-known transitions: grokking, and the forming of induction heads."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

import jaxattn
from jaxattn import probes, report
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study, trained_and_untrained

SEEDS = 3
DECAY = "train.weight_decay"
SHARE = "task.train_share"
FITS = 0.99  # The training accuracy from which a member fits its examples.
CURVATURE_STEPS = 24
TOP_FREQUENCIES = 4
ABLATED = 2


def conduct(study: Study) -> None:
    run = study.train("grokking", {"evaluate.probes": ["weight_norms"]}, seeds=SEEDS)
    varied = [{DECAY: [0.5, 2]}, {SHARE: [0.4, 0.7, 0.9]}]
    changes = {"sweep": varied, "evaluate.probes": [], "checkpoint.every": 50}
    others = study.train("grokking", changes, seeds=SEEDS, label="grokking-varied")
    grokking(study.on(Finding.GROKKING), run, others)
    through_grokking(study.on(Finding.GROKKING), run)

    recall = study.train("induction", {}, seeds=SEEDS)
    induction_heads(study.on(Finding.INDUCTION_HEADS), recall)
    head_kinds(study.on(Finding.INDUCTION_KINDS), recall)


def members_with(run: jaxattn.Run, key: str, value: float) -> list[int]:
    section, name = key.split(".")
    return [m for m in range(len(run.members)) if run.member_settings(m)[section][name] == value]


def share_that_grok(timelines: Sequence[jaxattn.Timeline]) -> float:
    names = [[phase.name for phase in timeline.phases] for timeline in timelines]
    return float(np.mean(["memorised" in own and own[-1] == "systematic" for own in names]))


def turns_and_fits(run: jaxattn.Run, members: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """When each member turns systematic, and first fits its training examples. Never is inf."""
    timelines = run.phases()
    fits = run.metrics.train_accuracy.sel(member=members) >= FITS
    turns = [timelines[member].transition_step or np.inf for member in members]
    return np.array(turns), fits.step.where(fits).min("step").fillna(np.inf).values


def delay(run: jaxattn.Run, members: Sequence[int]) -> float:
    """The median of the one step over the other. A member that never turns shows no delay."""
    turns, fits = turns_and_fits(run, members)
    return float(np.median([t / f if t < np.inf else 0 for t, f in zip(turns, fits, strict=True)]))


def grokking(study: Study, run: jaxattn.Run, others: jaxattn.Run) -> None:
    timelines = run.phases()
    members = {decay: members_with(run, DECAY, decay) for decay in (1, 0)}
    decayed, free = ([timelines[member] for member in own] for own in members.values())
    claim = "1. Decay 1: share of seeds that go through memorised to systematic"
    study.check(claim, share_that_grok(decayed), ">", 0.5, {"decay 0": share_that_grok(free)})
    plenty = {"trained on 90% of the table": delay(others, members_with(others, SHARE, 0.9))}
    claim = "1. Decay 1: the transition step / the step that fits the training set"
    study.check(claim, delay(run, members[1]), ">=", 3, plenty)
    stuck, control = (np.mean([t.outcome == "memorised" for t in own]) for own in (free, decayed))
    study.check(
        "2. Decay 0: share of seeds that end memorised", stuck, ">", 0.5, {"decay 1": control}
    )
    study.draw("grokking", report.plot_overview(run.metrics, [decayed[0], free[0]]))

    figure, axes = report.panels(1, 2)
    sweeps = {
        DECAY: {0: run, 0.5: others, 1: run, 2: others},
        SHARE: {0.4: others, 0.5: run, 0.7: others, 0.9: others},
    }
    for (key, runs), ax in zip(sweeps.items(), axes, strict=True):
        steps = {}
        for value, own in runs.items():
            chosen = members[1] if (key, own) == (SHARE, run) else members_with(own, key, value)
            steps[value] = turns_and_fits(own, chosen)
        name = key.partition(".")[2].replace("_", " ")
        turns, fits = ({f"{name} {v}": np.median(s[at]) for v, s in steps.items()} for at in (0, 1))
        study.report(f"6. Transition step by {name} (inf is not by the end)", turns)
        study.report(f"6. Step that fits the training set, by {name}", fits)
        for value, (turned, fitted) in steps.items():
            last = np.where(np.isinf(turned), run.steps[-1], np.nan)
            ax.plot([value] * len(turned), turned, "o", color="#0072B2", label="turns systematic")
            ax.plot(
                [value] * len(turned), last, "^", color="#0072B2", mfc="white", label="not by then"
            )
            ax.plot([value] * len(turned), fitted, "s", color="#D55E00", label="fits its examples")
        ax.set(xlabel=name, ylabel="step", yscale="log", xticks=list(steps))
    axes[1].legend(handles=axes[1].lines[:3], frameon=False, fontsize="small")
    study.draw("decay-and-share", figure)


def fourier_shares(run: jaxattn.Run, member: int, steps: Sequence[int]) -> xr.DataArray:
    """Each frequency's share of the variance of the residues' embeddings."""
    tables = np.stack([run.params(step, member)["tokens"]["embedding"][:-1] for step in steps])
    power = np.square(abs(np.fft.rfft(tables, axis=1)[:, 1:])).sum(axis=-1)
    coords = {"step": list(steps), "frequency": 1 + np.arange(power.shape[1])}
    return xr.DataArray(
        power / power.sum(axis=1, keepdims=True), coords, name="share of variance"
    ).T


def through_grokking(study: Study, run: jaxattn.Run) -> None:
    evaluated = run.metrics.step.values
    steps = np.unique(evaluated[np.linspace(0, len(evaluated) - 1, CURVATURE_STEPS).astype(int)])
    firsts = {f"decay {decay}": members_with(run, DECAY, decay)[0] for decay in (1, 0)}
    curvature = run.replay(probes.Sharpness(), steps, firsts.values())
    figure, axes = report.panels(2, 4)
    spectra = {name: fourier_shares(run, member, steps.tolist()) for name, member in firsts.items()}
    ends = {}
    most = max(float(spectrum.max()) for spectrum in spectra.values())
    for (name, member), row in zip(firsts.items(), axes, strict=True):
        timeline = run.phases()[member]
        spectrum = spectra[name]
        report.plot_behaviour(run.metrics, timeline, row[0])
        report.plot_result(run.metrics, timeline, "total_weight_norm", row[1])
        report.plot_result(curvature, timeline, "sharpness", row[2])
        report.plot_map(spectrum, (0, most), row[3])
        row[0].set_title(name)
        row[2].set_yscale("log")
        top = np.sort(spectrum, axis=0)[-TOP_FREQUENCIES:].sum(axis=0)
        own = curvature.sel(member=member)
        norms = run.metrics.total_weight_norm.sel(member=member)
        for at, when in ((0, "untrained"), (-1, name)):
            ends[when] = norms[at], own.sharpness[at], own.sharpness_error[at], top[at]
    study.draw("through-grokking", figure)
    share = f"share of the embedding's variance in {TOP_FREQUENCIES} frequencies"
    for at, what in enumerate(("weight norm", "sharpness", "the sharpness's error", share)):
        figures = {when: values[at] for when, values in ends.items()}
        study.report(
            f"6. First seed, at the end: {what}", {"decay 1": figures.pop("decay 1")}, figures
        )


def induction_heads(study: Study, run: jaxattn.Run) -> None:
    metrics = run.metrics
    last = run.steps[-1]
    accuracy = metrics.accuracy.sel(step=last)
    guessing = {"guessing among the context's labels": run.examples.chance}
    study.check("3. Recall: accuracy", accuracy.median(), ">=", 0.99, guessing, role="premise")
    best = metrics.induction.sel(layer=1).max("head").median("member", skipna=False)
    trained, untrained = trained_and_untrained(best)
    claim = "3. The best induction score in layer 1"
    study.check(claim, trained, ">=", 0.7, untrained)
    study.check(f"{claim}, untrained", untrained["untrained"], "<=", 0.3, {"trained": trained})

    def cost(member: int, heads: np.ndarray) -> float:
        ablated = {"model.ablated_heads": [[0, head] for head in heads.tolist()]}
        left = run.replay("accuracy", [last], [member], overrides=ablated).accuracy.item()
        return 1 - left / accuracy.sel(member=member).item() if left else 1.0

    ranks = np.argsort(-metrics.previous_token.sel(step=last, layer=0).values, axis=1)
    top, rest = (
        {
            f"{count} heads": np.median([cost(m, own[:count]) for m, own in enumerate(order)])
            for count in range(ABLATED, ranks.shape[1] + 1)
        }
        for order in (ranks, ranks[:, ::-1])
    )
    claim = (
        f"4. Share of the accuracy lost without the {ABLATED} best previous-token heads of layer 0"
    )
    lost = top[f"{ABLATED} heads"]
    control = {"as many other heads": rest[f"{ABLATED} heads"]}
    # All four heads of that layer learn to look one back, so any two can stand in for the others.
    study.check(claim, lost, ">=", 0.5, control, expected=False)
    study.report("4. The same without more of the best, beside as many of the worst", top, rest)
    scores = metrics.previous_token.sel(layer=0).min("head").median("member", skipna=False)
    lowest, untrained = trained_and_untrained(scores)
    study.report("4. The lowest previous-token score in layer 0", {"trained": lowest}, untrained)
    study.draw("induction", report.plot_overview(metrics, run.phases()))


def head_kinds(study: Study, run: jaxattn.Run) -> None:
    """A previous-token head does its work at a label, and an induction head at the query."""
    end = run.metrics.isel(step=-1)
    for name, layer, query, high, low in [
        ("previous_token", 0, -2, "positional", "symbolic"),
        ("induction", 1, -1, "symbolic", "positional"),
    ]:
        scores = run.replay(probes.Scores(query=query), [run.steps[-1]]).isel(step=0, layer=layer)
        own = scores.isel(head=end[name].sel(layer=layer).argmax("head").drop_vars("step"))
        lean, shuffled = ((own[high + x] - own[low + x]).median() for x in ("", "_shuffled"))
        claim = f"5. The strongest {name.replace('_', '-')} head"
        study.check(f"{claim}: {high} - {low}", lean, ">", 0, {"shuffled": shuffled})
        study.report(f"{claim}: {high} - {low}, by seed", own[high] - own[low])
        study.report(f"{claim}: its clearance of that control", {"median": own.clearance.median()})
