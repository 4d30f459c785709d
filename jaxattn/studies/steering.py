"""Changing heads during training, each time beside a control and a placebo."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

import jaxattn
from jaxattn import probes, report
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study, at_the_end, report_delays

OFFSET = "train.steering.0.offset"
STRENGTH = "train.steering.0.strength"
WEIGHT = "train.penalties.0.weight"
DOSES = (1, 2, 4)
WEIGHTS = (0.02, 0.1, 0.5)
UNPENALISED = {WEIGHT: 0}
SEEDS = 6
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


def speed_ups(comparison: xr.Dataset) -> xr.DataArray:
    """By arm, the median over seeds of the control's transition step over the arm's."""
    steps = comparison.value_by_pair
    return ((steps - comparison.delay_by_pair) / steps).median("pair")


def previous_token_bias(study: Study) -> None:
    changes = {
        "task.pairs": 8,
        "train.steering": [{"name": "bias", "heads": [[0, 0]], "offset": 1}],
        "sweep": [{OFFSET: [1], STRENGTH: [0, *DOSES]}, {OFFSET: [2], STRENGTH: DOSES}],
        "evaluate.locate": True,
        "checkpoint.every": 4,
    }
    run = study.train("induction", PLAIN | changes, seeds=3, label="induction-biased")
    comparison = run.compare(control={STRENGTH: 0})
    gain = speed_ups(comparison).sel(arm=f"offset 1, strength {DOSES[-1]}")
    placebo_gain = speed_ups(comparison).sel(arm=f"offset 2, strength {DOSES[-1]}")
    claim = f"1. Speed-up from a bias of {DOSES[-1]} on one head, toward"
    # The model leans on so strong a bias, and its weights alone never learn the task.
    controls = {"the placebo": placebo_gain}
    study.check(f"{claim} the previous token", gain, ">=", 2, controls)
    study.check(f"{claim} two tokens back", placebo_gain, "<", SOONER, {"the previous token": gain})

    report_delays(study, "1. Delay of the weights alone", comparison)
    study.report("1. Transition step of the control", {"mean": comparison.value_by_pair[0].mean()})

    timelines = run.phases()
    is_right = run.metrics.accuracy >= timelines[0].rules.systematic
    first_right = is_right.step.where(is_right).min("step")
    helped = run.compare(first_right, control={STRENGTH: 0})
    study.report(
        "1. First evaluation at 90%, with the bias in force", helped.value_by_pair.mean("pair")
    )

    strongest = {OFFSET: 1, STRENGTH: DOSES[-1]}
    biased = [one for one in timelines if strongest.items() <= one.settings.items()]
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


def scores_move(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    leans = {}
    for name, run in runs.items():
        scores = at_the_end(run, probes.Scores(shuffles=0, examples=128))
        lean = (scores.symbolic - scores.positional).mean(["layer", "head"])
        leans[name] = run.compare(lean, control=UNPENALISED)
        claim = f"2. {name.capitalize()}: the heads' final symbolic - positional score"
        study.report(claim, leans[name].value_by_pair.mean("pair", skipna=False))
    starts = {name: lean.value_by_pair[0].mean().item() for name, lean in leans.items()}
    for kind, sign in (("symbolic", 1), ("positional", -1)):
        # The task whose control lies furthest the other way has the most room.
        _, roomiest = min((sign * start, name) for name, start in starts.items())
        lean = leans[roomiest]
        shift = sign * lean.difference.sel(arm=f"weight {sign * WEIGHTS[-1]:g}")
        spread = abs(lean.value_by_pair[0].diff("pair")).median()
        noise = {"from one seed of the control to the next": spread}
        claim = f"2. How far the strongest {kind} penalty moves the scores, where they have room"
        study.check(claim, shift, ">=", 0.3, noise, role="premise")


def imposed_kinds(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    """Any of the arms may pass, so the 5% risk of a false finding is shared out among them."""
    confidence = 1 - 0.05 / (2 * len(WEIGHTS) * len(runs))
    figure, axes = report.panels(2, len(runs))
    counts = dict.fromkeys(["sooner", "later", "higher", "lower"], 0)
    for (name, run), (above, below) in zip(runs.items(), axes.T, strict=True):
        changes = LONGER[name] | {"evaluate.examples": LONGER_EXAMPLES}
        accuracy = at_the_end(run, "accuracy", overrides=changes).hard_accuracy.fillna(0)
        delays = run.compare(control=UNPENALISED, confidence=confidence)
        is_large = abs(np.log(speed_ups(delays))) >= np.log(SOONER)
        gains = run.compare(accuracy, control=UNPENALISED, confidence=confidence)
        verdicts = [*delays.verdict[is_large].values]
        verdicts += [*gains.verdict[abs(gains.difference) >= FURTHER].values]
        for verdict in counts:
            counts[verdict] += verdicts.count(verdict)

        claim = f"3. {name.capitalize()}"
        report_delays(study, f"{claim}: delay", run.compare(control=UNPENALISED))
        gains = run.compare(accuracy, control=UNPENALISED)
        figures = gains[["difference", "low", "high"]].to_dataarray("figure")
        study.report(f"{claim}: gain in accuracy on longer inputs where no shortcut works", figures)
        report.plot_doses(run.phases(), WEIGHT, above)
        above.set(title=name, xlabel="")
        draw_gains_by_weight(below, gains)
    study.draw("penalties", figure)

    claim = "3. Pairs of a task and a penalty under which the model"
    control = {"it is later": counts["later"]}
    study.check(f"{claim} turns sooner", counts["sooner"], ">=", 1, control)
    control = {"it is worse": counts["lower"]}
    claim = f"{claim} is better on longer inputs"
    study.check(claim, counts["higher"], ">=", 1, control)


def draw_gains_by_weight(ax: Axes, gains: xr.Dataset) -> None:
    weights = sorted([*(-weight for weight in WEIGHTS), 0, *WEIGHTS])
    gains = gains.sel(arm=[f"weight {weight:g}" for weight in weights])
    places = range(len(weights))
    ax.errorbar(places, gains.difference, gains.high - gains.difference, fmt="s-", lw=1, ms=5)
    ax.axhline(0, color="grey", ls="--", lw=0.8)
    ax.set_xticks(places, [f"{weight:g}" for weight in weights])
    ax.set_ylabel("gain in accuracy on longer inputs")
    ax.set_xlabel("← positional      weight      symbolic →")
