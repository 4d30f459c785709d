"""Changing heads during training, each time beside a control and a placebo."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

import jaxattn
from jaxattn import probes, report
from jaxattn.analysis.seeds import summarise
from jaxattn.studies import circuits
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study, at_the_end, median

OFFSET = "train.steering.0.offset"
STRENGTH = "train.steering.0.strength"
WEIGHT = "train.penalties.0.weight"
DOSES = (1, 2, 4)
WEIGHTS = (0.02, 0.1, 0.5)
SEEDS = 6  # The fewest whose range is a 95% interval of the median.
PLAIN: dict[str, Any] = {
    "evaluate.probes": [],
    "evaluate.locate": False,
    "evaluate.examples": 1024,
    "checkpoint.every": 100,
    "evaluate.every": 20,
    "evaluate.growth": 0.04,
}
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
SOONER = 1.2  # The least speed-up that counts.
FURTHER = 0.05  # The least gain in accuracy that counts.


def conduct(study: Study) -> None:
    circuits.conduct(study)
    previous_token_bias(study.on(Finding.BIAS_HELPS))
    negative_weights = [-weight for weight in WEIGHTS]
    penalised = {
        "train.penalties": [{"name": "symbolic", "weight": 0}],
        f"sweep.{WEIGHT}": sorted([*negative_weights, 0, *WEIGHTS]),
    }
    runs = {
        name: study.train(name, PLAIN | recipe | penalised, seeds=SEEDS, label=f"{name}-penalised")
        for name, recipe in RECIPES.items()
    }
    scores_move(study.on(Finding.IMPOSED_KINDS), runs)
    imposed_kinds(study.on(Finding.IMPOSED_KINDS), runs)
    curriculum(study.on(Finding.CURRICULUM))


def with_settings(run: jaxattn.Run, wanted: dict[str, Any]) -> list[jaxattn.Timeline]:
    """Return the members that have these swept settings, in the order of their seeds."""
    matches = [timeline for timeline in run.phases() if wanted.items() <= timeline.settings.items()]
    return sorted(matches, key=lambda timeline: timeline.settings["seed"])


def turns(timelines: Sequence[jaxattn.Timeline]) -> np.ndarray:
    """A member that never turns counts as turning just after its last step."""
    return np.array(
        [timeline.transition_step or (timeline.last_step or 0) + 1 for timeline in timelines]
    )


def report_turns(study: Study, claim: str, arms: dict[str, list[jaxattn.Timeline]]) -> None:
    figures = {}
    for name, timelines in arms.items():
        summary = summarise(timelines)
        for statistic in ("median", "low", "high"):
            figures[f"{name}, {statistic}"] = summary[statistic]
    study.report(f"{claim} (inf is not by the end)", figures)


def previous_token_bias(study: Study) -> None:
    changes = {
        "task.pairs": 8,
        "train.steering": [{"name": "bias", "heads": [[0, 0]], "offset": 1}],
        "sweep": [{OFFSET: [1], STRENGTH: [0, *DOSES]}, {OFFSET: [2], STRENGTH: DOSES}],
        "evaluate.locate": True,
        "checkpoint.every": 4,
    }
    run = study.train("induction", PLAIN | changes, seeds=3, label="induction-biased")
    control = with_settings(run, {STRENGTH: 0})
    biased = with_settings(run, {OFFSET: 1, STRENGTH: DOSES[-1]})
    placebo = with_settings(run, {OFFSET: 2, STRENGTH: DOSES[-1]})
    gain = np.median(turns(control) / turns(biased))
    placebo_gain = np.median(turns(control) / turns(placebo))
    claim = f"1. Speed-up from a bias of {DOSES[-1]} on one head, toward"
    # The model leans on so strong a bias, and its weights alone never learn the task.
    controls = {"the placebo": placebo_gain}
    study.check(f"{claim} the previous token", gain, ">=", 2, controls, expected=False)
    study.check(f"{claim} two tokens back", placebo_gain, "<", SOONER, {"the previous token": gain})

    arms = {"control": control}
    for offset in (1, 2):
        for dose in DOSES:
            wanted = {OFFSET: offset, STRENGTH: dose}
            arms[f"offset {offset}, strength {dose}"] = with_settings(run, wanted)
    report_turns(study, "1. Transition step", arms)

    is_right = run.metrics.accuracy >= control[0].rules.systematic
    first_right = is_right.step.where(is_right).min("step").fillna(np.inf)
    with_help = {
        name: np.median(first_right.sel(member=[timeline.member for timeline in timelines]))
        for name, timelines in arms.items()
    }
    study.report("1. First evaluation at 90%, with the bias in force", with_help)

    members = [timeline.member for timeline in biased]
    released = at_the_end(run, "accuracy", members, overrides={"train.steering": []}).accuracy
    kept = run.metrics.accuracy.sel(member=members, step=run.steps[-1])
    study.report(
        "1. Final accuracy",
        {"without the bias": released.median()},
        control={"with it": kept.median()},
    )
    figure, axes = report.panels(1, 2)
    report.plot_doses(run.phases(), STRENGTH, axes[0])
    report.plot_behaviour(run.metrics, biased[0], axes[1])
    study.draw("bias", figure)


def by_weight(values: xr.DataArray) -> xr.DataArray:
    """Lay out a result of each member over `weight` and `seed`."""
    values = values.rename({WEIGHT: "weight"})
    return values.set_index(member=["weight", "seed"]).unstack()


def scores_move(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    leans = {}
    for name, run in runs.items():
        scores = at_the_end(run, probes.Scores(shuffles=0, examples=128))
        leans[name] = by_weight((scores.symbolic - scores.positional).mean(["layer", "head"]))
        claim = f"2. {name.capitalize()}: the heads' final symbolic - positional score"
        study.report(claim, leans[name].median("seed", skipna=False))
    for kind, sign in (("symbolic", 1), ("positional", -1)):
        # The task whose control lies furthest the other way has the most room.
        starts = {name: sign * lean.sel(weight=0).median().item() for name, lean in leans.items()}
        lean = leans[min(starts, key=lambda name: starts[name])]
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
        results = at_the_end(run, "accuracy", overrides=changes)
        accuracy = by_weight(results.hard_accuracy.fillna(0))
        weights = accuracy.weight.values.tolist()
        arms = {weight: with_settings(run, {WEIGHT: weight}) for weight in weights}
        for weight in weights:
            if weight != 0:
                speed_ups.append(turns(arms[0]) / turns(arms[weight]))
                gains.append((accuracy.sel(weight=weight) - accuracy.sel(weight=0)).values)

        claim = f"3. {name.capitalize()}"
        named_arms = {f"weight {weight:g}": arm for weight, arm in arms.items()}
        report_turns(study, f"{claim}: transition step", named_arms)
        spread = accuracy.quantile([0.5, 0, 1], "seed").T
        study.report(f"{claim}: accuracy on longer inputs where no shortcut works", spread)
        report.plot_doses(run.phases(), WEIGHT, above)
        above.set(title=name, xlabel="")
        draw_accuracy_by_weight(below, spread)
    study.draw("penalties", figure)

    check_every_seed(study, np.log(speed_ups), np.log(SOONER), helps="turns sooner", harms="later")
    check_every_seed(
        study, np.array(gains), FURTHER, helps="is better on longer inputs", harms="worse"
    )


def draw_accuracy_by_weight(ax: Axes, spread: xr.DataArray) -> None:
    """`spread` holds the median, the lowest and the highest seed at each weight."""
    weights = spread.weight.values.tolist()
    places = range(len(weights))
    middle, low, high = spread.values.T
    ax.errorbar(places, middle, [middle - low, high - middle], fmt="o-", lw=1)
    ax.axhline(spread.sel(weight=0, quantile=0.5).item(), color="grey", ls="--", lw=0.8)
    ax.set_xticks(places, [f"{weight:g}" for weight in weights])
    ax.set(ylabel="accuracy on longer inputs", ylim=(0, 1.02))
    ax.set_xlabel("← positional      weight      symbolic →")


def check_every_seed(
    study: Study, gains: np.ndarray, least: float, *, helps: str, harms: str
) -> None:
    """Count the arms in which every seed gains, and the median gains at least `least`."""

    def count(by_arm_and_seed: np.ndarray) -> int:
        is_unanimous = (by_arm_and_seed > 0).all(axis=1)
        is_large = np.median(by_arm_and_seed, axis=1) >= least
        return int(np.sum(is_unanimous & is_large))

    claim = f"3. Pairs of a task and a penalty under which every seed {helps}"
    control = {f"every seed is {harms}": count(-gains)}
    study.check(claim, count(gains), ">=", 1, control, expected=False)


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
        accuracies[name] = median(run.metrics.hard_accuracy_by_depth.isel(step=-1))
        report.plot_strata(run.metrics, run.phases()[0], "depth", ax)
        ax.set(title=name, xscale="linear", xlim=(0, run.steps[-1]))
        ax.legend(loc="lower right", fontsize="xx-small", frameon=False)
    claim = "4. Character tokens, no convolution: share of seeds that end systematic"
    study.check(claim, shares["curriculum"], ">", 0.5, {"no curriculum": shares["no curriculum"]})
    claim = "4. Final accuracy where no shortcut works, with the curriculum and without"
    study.report(claim, accuracies["curriculum"], accuracies["no curriculum"])
    report_turns(study, "4. Transition step", {name: run.phases() for name, run in runs.items()})
    study.draw("curriculum", figure)
