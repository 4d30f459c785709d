"""Changing heads during training, each time beside a control and a placebo."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

import jaxattn
from jaxattn import probes, report
from jaxattn.analysis.seeds import summarise
from jaxattn.studies import circuits
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study

OFFSET = "train.steering.0.offset"
STRENGTH = "train.steering.0.strength"
WEIGHT = "train.penalties.0.weight"
DOSES = (1, 2, 4)
WEIGHTS = (0.02, 0.1, 0.5)
SEEDS = 6  # The fewest whose range is a 95% interval of the median.
PLAIN = {"evaluate.probes": [], "evaluate.locate": False, "evaluate.examples": 1024}
PLAIN |= {"checkpoint.every": 100, "evaluate.every": 20, "evaluate.growth": 0.04}
# Number and Letter stop early, but keep their presets' schedule.
RECIPES: dict[str, dict[str, Any]] = {
    "binding": {"model.position.base": 100, "evaluate.examples": 4096},
    "number": {"train.steps": 1000, "train.decay_steps": 2000},
    "letter": {"train.steps": 500, "train.decay_steps": 2000},
}
LONGER = {
    "binding": {"task.lines": 16},
    "number": {"task.extra_tokens": 30},
    "letter": {"task.extra_tokens": 100, "task.decoys": 3},
}
LONGER_EXAMPLES = 256
SOONER = 1.2
FURTHER = 0.05  # The least speed-up, and the least gain in accuracy, that count.


def conduct(study: Study) -> None:
    circuits.conduct(study)
    previous_token_bias(study.on(Finding.BIAS_HELPS))
    penalised: dict[str, Any] = {"train.penalties": [{"name": "symbolic", "weight": 0}]}
    penalised |= {f"sweep.{WEIGHT}": sorted({0, *WEIGHTS, *(-one for one in WEIGHTS)})}
    runs = {
        name: study.train(name, PLAIN | recipe | penalised, seeds=SEEDS, label=f"{name}-penalised")
        for name, recipe in RECIPES.items()
    }
    scores_move(study.on(Finding.IMPOSED_KINDS), runs)
    imposed_kinds(study.on(Finding.IMPOSED_KINDS), runs)
    curriculum(study.on(Finding.CURRICULUM))


def with_settings(run: jaxattn.Run, wanted: dict[str, Any]) -> list[jaxattn.Timeline]:
    """The members that have these swept settings, in the order of their seeds."""
    own = [one for one in run.phases() if wanted.items() <= one.settings.items()]
    return sorted(own, key=lambda timeline: timeline.settings["seed"])


def turns(timelines: Sequence[jaxattn.Timeline]) -> np.ndarray:
    """A member that never turns counts as turning just after its last step."""
    return np.array([one.transition_step or (one.last_step or 0) + 1 for one in timelines])


def report_turns(study: Study, claim: str, arms: dict[str, list[jaxattn.Timeline]]) -> None:
    found = {name: summarise(timelines) for name, timelines in arms.items()}
    figures = {f"{n}, {k}": one[k] for n, one in found.items() for k in ("median", "low", "high")}
    study.report(f"{claim} (inf is not by the end)", figures)


def previous_token_bias(study: Study) -> None:
    bias = {"name": "bias", "heads": [[0, 0]], "offset": 1}
    arms = [{OFFSET: [1], STRENGTH: [0, *DOSES]}, {OFFSET: [2], STRENGTH: DOSES}]
    changes = {"task.pairs": 8, "train.steering": [bias], "sweep": arms}
    changes |= {"evaluate.locate": True, "checkpoint.every": 4}
    run = study.train("induction", PLAIN | changes, seeds=3, label="induction-biased")
    control = with_settings(run, {STRENGTH: 0})
    biased, placebo = (with_settings(run, {OFFSET: n, STRENGTH: DOSES[-1]}) for n in (1, 2))
    gain, placebo_gain = (np.median(turns(control) / turns(arm)) for arm in (biased, placebo))
    claim = f"1. Speed-up from a bias of {DOSES[-1]} on one head, toward"
    study.check(f"{claim} the previous token", gain, ">=", 2, {"the placebo": placebo_gain})
    study.check(f"{claim} two tokens back", placebo_gain, "<", SOONER, {"the previous token": gain})
    each = {
        f"offset {n}, strength {dose}": with_settings(run, {OFFSET: n, STRENGTH: dose})
        for n in (1, 2)
        for dose in DOSES
    }
    report_turns(study, "1. Transition step", {"control": control} | each)
    members = [one.member for one in biased]
    last = run.steps[-1]
    released = run.replay("accuracy", [last], members, overrides={"train.steering": []})
    kept = {"with it": run.metrics.accuracy.sel(member=members, step=last).median()}
    study.report("1. Final accuracy", {"without the bias": released.accuracy.median()}, kept)
    figure, axes = report.panels(1, 2)
    report.plot_doses(run.phases(), STRENGTH, axes[0])
    report.plot_behaviour(run.metrics, biased[0], axes[1])
    study.draw("bias", figure)


def by_weight(values: xr.DataArray) -> xr.DataArray:
    """A result over members, laid out over `weight` and `seed`."""
    return values.rename({WEIGHT: "weight"}).set_index(member=["weight", "seed"]).unstack()


def scores_move(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    leans = {}
    for name, run in runs.items():
        scores = run.replay(probes.Scores(shuffles=0, examples=128), [run.steps[-1]]).isel(step=0)
        leans[name] = by_weight((scores.symbolic - scores.positional).mean(["layer", "head"]))
        claim = f"2. {name.capitalize()}: the heads' final symbolic - positional score"
        study.report(claim, leans[name].median("seed", skipna=False))
    for kind, sign in (("symbolic", 1), ("positional", -1)):
        # The task whose control lies furthest the other way has the most room.
        lean = min(leans.values(), key=lambda own: sign * own.sel(weight=0).median().item())
        control = lean.sel(weight=0)
        shift = sign * (lean.sel(weight=sign * WEIGHTS[-1]) - control).median(skipna=False)
        noise = {"from one seed of the control to the next": abs(control.diff("seed")).median()}
        claim = f"2. How far the strongest {kind} penalty moves the scores, where they have room"
        study.check(claim, shift, ">=", 0.3, noise, role="premise")


def imposed_kinds(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    """Each seed is compared with its own control, from which it differs only in the penalty."""
    figure, axes = report.panels(2, len(runs))
    speed_ups = []
    gains = []
    for (name, run), (above, below) in zip(runs.items(), axes.T, strict=True):
        changes = LONGER[name] | {"evaluate.examples": LONGER_EXAMPLES}
        found = run.replay("accuracy", [run.steps[-1]], overrides=changes).isel(step=0)
        accuracy = by_weight(found.hard_accuracy.fillna(0))
        arms = {w: with_settings(run, {WEIGHT: w}) for w in accuracy.weight.values.tolist()}
        speed_ups += [turns(arms[0]) / turns(arm) for weight, arm in arms.items() if weight]
        gains += list((accuracy.drop_sel(weight=0) - accuracy.sel(weight=0)).values)

        claim = f"3. {name.capitalize()}"
        report_turns(study, f"{claim}: transition step", {f"weight {w:g}": arms[w] for w in arms})
        spread = accuracy.quantile([0.5, 0, 1], "seed").T
        study.report(f"{claim}: accuracy on longer inputs where no shortcut works", spread)
        report.plot_doses(run.phases(), WEIGHT, above)
        middle, low, high = spread.values.T
        below.errorbar(range(len(arms)), middle, [middle - low, high - middle], fmt="o-", lw=1)
        below.axhline(spread.sel(weight=0, quantile=0.5), color="grey", ls="--", lw=0.8)
        below.set_xticks(range(len(arms)), [f"{weight:g}" for weight in arms])
        below.set(ylabel="accuracy on longer inputs", ylim=(0, 1.02))
        above.set(title=name, xlabel="")
        below.set_xlabel("← positional      weight      symbolic →")
    study.draw("penalties", figure)

    for paired, least, helps, harms in [
        (np.log(speed_ups), np.log(SOONER), "turns sooner", "later"),
        (np.array(gains), FURTHER, "is better on longer inputs", "worse"),
    ]:
        helped, harmed = (
            np.sum((own > 0).all(axis=1) & (np.median(own, axis=1) >= least))
            for own in (paired, -paired)
        )
        claim = f"3. Pairs of a task and a penalty under which every seed {helps}"
        study.check(claim, helped, ">=", 1, {f"every seed is {harms}": harmed}, expected=False)


def curriculum(study: Study) -> None:
    runs = {
        "curriculum": study.train("binding-curriculum", {}, seeds=3),
        "no curriculum": study.train(
            "binding-curriculum", {"train.curriculum": []}, seeds=3, label="binding-unstaged"
        ),
    }
    shares = {}
    accuracies = {}
    figure, axes = report.panels(1, 2)
    for (name, run), ax in zip(runs.items(), axes, strict=True):
        shares[name] = np.mean([timeline.outcome == "systematic" for timeline in run.phases()])
        final = run.metrics.hard_accuracy_by_depth.isel(step=-1)
        accuracies[name] = final.median("member", skipna=False)
        report.plot_strata(run.metrics, run.phases()[0], "depth", ax)
        ax.set(title=name, xscale="linear", xlim=(0, run.steps[-1]))
        ax.legend(loc="lower right", fontsize="xx-small", frameon=False)
    claim = "4. Character tokens, no convolution: share of seeds that end systematic"
    study.check(claim, shares.pop("curriculum"), ">", 0.5, shares)
    claim = "4. Final accuracy where no shortcut works, with the curriculum and without"
    study.report(claim, *accuracies.values())
    report_turns(study, "4. Transition step", {name: run.phases() for name, run in runs.items()})
    study.draw("curriculum", figure)
