"""Which position encodings generalise past their training scale. After Chen et al. (2510.04130)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from scipy import stats

import jaxattn
from jaxattn import report, tasks, theory
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study, learnt_at, median

ENCODING = "model.position.name"
HINT = "model.position.scale_hint"
SEEDS = 3
SEVEN = ("copy", "reverse", "shift", "parity", "addition", "multiplication", "division")
ALIGNED = {
    "copy": ["ipe", "ape", "rpe"],
    "reverse": ["ipe", "ape", "rpe"],
    "shift": ["ipe", "ape", "rpe"],
    "parity": ["ipe", "ape", "rpe"],
}
# Enough steps to fit the training scales in base 10.
DECIMAL_STEPS = {"addition": 1200, "multiplication": 5000, "division": 5000}
HINT_SEEDS = 12  # Paired gains have a deviation of 0.28, so these tell their mean to within 0.2.
SELECTS = ("select-first", "select-middle", "select-last")
FIXED_PLACE = "for a fixed place or offset, which LBPE gets as inputs"
# Each preset, whether LBPE reads the scale, and the easier terms on which it would pass.
LEARNED = (
    *((name, False, FIXED_PLACE) for name in SELECTS),
    ("select-middle", True, "with the scale as an input, which is our idea"),
)
# Each target's weights, its LRC up to row 20, and the largest error under APE, RPE and the ideal.
POLA: dict[str, tuple[Callable[[int, int], float], list[int]]] = {
    "x_i + 2 x_(i-1)": (lambda i, j: {0: 1, 1: 2}.get(i - j, 0), [2, 2, 0, 0]),
    "x_1 + x_i": (lambda i, j: j in (1, i), [1, 1, 1, 0]),
    "sum of j x_j": (lambda i, j: j, [20, 20, 17, 20]),
}


def conduct(study: Study) -> None:
    on_ipe = study.on(Finding.IPE_SUCCEEDS)
    linear_attention(on_ipe)
    relations(on_ipe)
    hinted = {name: trained(study, name, {}) for name in SEVEN}
    ideal(on_ipe, hinted)
    ideal_labels(on_ipe, hinted)
    aligned = {}
    for name, encodings in ALIGNED.items():
        changes = {"task.form": "aligned", f"sweep.{ENCODING}": encodings}
        aligned[name] = trained(study, name, changes, suffix="-aligned")
    baselines(study, aligned)
    convergence(study.on(Finding.SCALE_HINT), hinted, aligned)
    hint_on_the_same_inputs(study.on(Finding.SCALE_HINT))
    learned(study.on(Finding.LEARNED_LABELS))
    parity_without_steps(study.on(Finding.OPERATORS), hinted["parity"])


def trained(study: Study, preset: str, changes: dict[str, Any], suffix: str = "") -> jaxattn.Run:
    """Train a run and open it afresh, so that the code of some 30 models leaves memory."""
    run = study.train(preset, changes, seeds=SEEDS, label=preset + suffix)
    return jaxattn.open_run(run.path)


def by_scale(run: jaxattn.Run, encoding: str | None = None) -> xr.DataArray:
    """Return the exact match over member, step and scale."""
    accuracy = run.metrics.accuracy_by_scale.rename("exact match")
    return accuracy[accuracy[ENCODING] == encoding] if encoding else accuracy


def final(accuracy: xr.DataArray) -> xr.DataArray:
    return median(accuracy.isel(step=-1))


def untrained(accuracy: xr.DataArray, scale: int) -> dict[str, xr.DataArray]:
    return {f"untrained, at scale {scale}": median(accuracy.isel(step=0)).sel(scale=scale)}


def linear_attention(study: Study) -> None:
    """Fit position-only linear attention (POLA) to each target. It needs no training."""
    for name, (target, expected) in POLA.items():
        labels: dict[str, Callable] = {
            "APE": lambda i, j: (i, j),
            "RPE": lambda i, j: i - j,
            "ideal": target,
        }
        figures: dict[str, Any] = {"LRC": theory.linear_complexity(target, 20)}
        for encoding, label in labels.items():
            figures[encoding] = theory.fit_pola(target, label).error.max()
        study.report(f"5. POLA, {name}: LRC and largest errors", figures)
        measured = np.array(list(figures.values()))
        distance = np.abs(measured - expected).max()
        control = {"if every encoding were exact": max(expected[1:])}
        claim = f"5. POLA, {name}: distance from {expected}"
        study.check(claim, distance, "<=", 1e-9, control, role="context")


def task_named(preset: str, **settings: Any) -> Any:
    """Build the task of a preset: `select-first` is `tasks.SelectFirst`."""
    kind = getattr(tasks, preset.title().replace("-", ""))
    return kind(**settings)


def relations(study: Study) -> None:
    in_usual_form = [task_named(name) for name in (*SEVEN, *SELECTS)]
    every = in_usual_form + [task_named(name, form="aligned") for name in SEVEN]
    accepted = np.mean([bool(theory.check_relation(task)) for task in every])
    rejected = np.mean([not theory.check_relation(task, shifted(task)) for task in every])
    claim = "5. Ideal relations that the checker accepts"
    study.check(claim, accepted, ">=", 1, {"shifted": 1 - rejected}, role="premise")
    claim = "5. The same, shifted by a place, that it rejects"
    study.check(claim, rejected, ">=", 1, {"ideal": 1 - accepted}, role="premise")
    counted = [*in_usual_form, tasks.ParityControl()]
    operators = {task.name: theory.check_relation(task).operators[20] for task in counted}
    study.report("5. Operators needed up to scale 20", operators)


def shifted(task: Any) -> Callable:
    """Return the task's ideal relation, with each key moved by one place."""
    label = task.relation.label
    if task.form == "hinted":
        return lambda i, j, n: label(i, j + 1, n)
    return lambda i, j, n: label(i, j + 1)


def ideal(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    curves = {}
    for name, run in runs.items():
        parts = [by_scale(run).drop_sel(scale=20).isel(step=[-1])]
        for scale in (20, 100):
            larger = run.replay(
                "accuracy", [run.steps[-1]], overrides={"task.test_scales": [scale]}
            )
            parts.append(larger.accuracy_by_scale)
        curves[name] = xr.concat(parts, "scale")
        for number, scale in [(1, 20), (7, 100)]:
            claim = f"{number}. IPE with a hint, {name}: scale {scale}"
            measured = final(curves[name]).sel(scale=scale)
            study.check(claim, measured, ">=", 0.95, untrained(by_scale(run), 20))
    worst = {name: curve.sel(scale=100).min(skipna=False) for name, curve in curves.items()}
    study.report("7. IPE with a hint at scale 100: the worst seed", worst)

    # In base 3, the lone digit is only ever 1 or 2.
    for name, steps in DECIMAL_STEPS.items():
        changes = {"task.base": 10, "train.steps": steps, "checkpoint.every": 50}
        decimal = by_scale(trained(study, name, changes, suffix="-base-10"))
        claim = f"1. IPE with a hint, {name} in base 10: scale"
        fitted = final(decimal).sel(scale=5)
        study.check(f"{claim} 5", fitted, ">=", 0.95, untrained(decimal, 5), role="premise")
        measured = final(decimal).sel(scale=20)
        study.check(f"{claim} 20", measured, ">=", 0.95, untrained(decimal, 20))
        curves[f"{name}, base 10"] = decimal.isel(step=-1)
    _, ax = report.panels(1, 1)
    ax.set(xscale="log", ylim=(-0.02, 1.02), title="IPE with a hint, trained to scale 5")
    ax.set_xticks([5, 10, 20, 100], ["5", "10", "20", "100"])
    study.draw("ideal", report.plot_curves(curves, "scale", ax))


def ideal_labels(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    figure, axes = report.panels(2, 4)
    example = {"task.test_scales": [5], "evaluate.examples": 1}
    for (name, run), ax in zip(runs.items(), axes.flat, strict=False):
        results = run.replay("labels", steps=[0], members=[0], overrides=example)
        report.plot_map(results.label.squeeze(), ax=ax)
        ax.set_title(f"{name}, scale 5")
    axes[-1, -1].remove()
    study.draw("ideal-labels", figure)


def baselines(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    def last(name: str, encoding: str, scale: int = 20) -> xr.DataArray:
        return final(by_scale(runs[name], encoding)).sel(scale=scale)

    on_ape = study.on(Finding.APE_FAILS)
    on_ipe = study.on(Finding.IPE_SUCCEEDS)
    for name in ("copy", "shift", "parity"):
        claim = f"2. APE, aligned {name}"
        start = untrained(by_scale(runs[name], "ape"), 5)
        on_ape.check(f"{claim}: scale 5", last(name, "ape", 5), ">=", 0.95, start, role="premise")
        on_ape.check(f"{claim}: scale 20", last(name, "ape"), "<=", 0.1, {"IPE": last(name, "ipe")})
    for name in ("reverse", "shift"):
        claim = f"3. IPE - RPE, aligned {name}: scale 20"
        rpe = last(name, "rpe")
        control = {"APE - RPE": last(name, "ape") - rpe}
        on_ipe.check(claim, last(name, "ipe") - rpe, ">=", 0.5, control)
    for name in ("copy", "parity"):  # Their operands lie at fixed offsets, so RPE has the labels.
        claim = f"3. RPE, aligned {name}: scale 20"
        control = {"APE": last(name, "ape")}
        on_ipe.check(claim, last(name, "rpe"), ">=", 0.95, control, role="context")

    figure, axes = report.panels(1, len(runs))
    for (name, run), ax in zip(runs.items(), axes, strict=True):
        report.plot_scales(run.metrics, run.phases(), ax)
        ax.set_title(f"{name}, aligned")
        medians = by_scale(run).isel(step=-1).groupby(ENCODING).median(skipna=False)
        on_ipe.report(f"8. Aligned {name}", medians)
    study.draw("aligned", figure)


def convergence(
    study: Study, hinted: dict[str, jaxattn.Run], aligned: dict[str, jaxattn.Run]
) -> None:
    figure, axes = report.panels(2, len(aligned))
    for name, column in zip(aligned, axes.T, strict=True):
        accuracies = {"hinted": by_scale(hinted[name]), "aligned": by_scale(aligned[name], "ipe")}
        timelines = {"hinted": hinted[name].phases(), "aligned": aligned[name].phases()}
        steps = {}
        for scale, ax in zip((5, 20), column, strict=True):
            curves = {form: accuracy.sel(scale=scale) for form, accuracy in accuracies.items()}
            for form, curve in curves.items():
                by_member = learnt_at(timelines[form], "scale", scale)
                steps[f"{form}, scale {scale}"] = np.median(by_member[curve.member.values])
            report.plot_curves(curves, "step", ax)
            ax.set(title=f"IPE, {name}, scale {scale}", ylim=(-0.02, 1.02))
        study.report(f"8. IPE, {name}: the step from which 90% are right", steps)
    study.draw("convergence", figure)


def hint_on_the_same_inputs(study: Study) -> None:
    """The hinted form is also the shorter, so only this comparison is of the hint alone."""
    changes = {
        ENCODING: "rpe",
        f"sweep.{HINT}": [None, 3],
        "task.test_scales": [5, 10],
        "evaluate.growth": 0,
        "evaluate.every": 100,
        "evaluate.locate": False,
    }
    run = study.train("addition", changes, seeds=HINT_SEEDS, label="addition-rpe")
    accuracy = by_scale(run).sel(scale=5)
    through_training = accuracy.mean("step", skipna=False)
    comparison = run.compare(through_training, control={HINT: None})
    without = comparison.isel(arm=0)
    hinted = comparison.isel(arm=1, drop=True)
    halves = np.split(without.value_by_pair.values, 2)
    no_treatment = stats.ttest_rel(*halves).confidence_interval()
    control = {"unhinted seeds, one half against the other": no_treatment.low}
    claim = "8. RPE on addition, gain from the hint in mean accuracy through training"
    study.check(f"{claim}: lower end", hinted.low, ">=", 0.1, control)
    gains = {name: hinted[name] for name in ("difference", "low", "high")}
    study.report(claim, gains, {"accuracy without": without.value_by_pair.mean()})
    has_hint = accuracy[HINT].notnull().values
    curves = {"with the hint": accuracy[has_hint], "without": accuracy[~has_hint]}
    study.draw("hint", report.plot_curves(curves, "step"))


def learned(study: Study) -> None:
    figure, axes = report.panels(len(LEARNED), 5)
    example = {"task.test_scales": [12], "evaluate.examples": 1}
    for (name, reads_scale, condition), row in zip(LEARNED, axes, strict=True):
        changes = {ENCODING: "lbpe", "model.position.reads_scale": reads_scale}
        title = f"LBPE, {name}, given the scale" if reads_scale else f"LBPE, {name}"
        suffix = "-given-the-scale" if reads_scale else ""
        run = trained(study, name, changes, suffix)
        accuracy = by_scale(run)
        fitted = final(accuracy).sel(scale=5)
        start = untrained(accuracy, 5)
        study.check(f"4. {title}: scale 5", fitted, ">=", 0.9, start, role="premise")
        longer = final(accuracy).sel(scale=20)
        start = untrained(accuracy, 20)
        study.check(f"4. {title}: scale 20", longer, ">=", 0.9, start, condition=condition)

        results = run.replay("labels", [run.steps[-1]], members=[0], overrides=example).squeeze()
        report.plot_scales(run.metrics, run.phases(), row[0])
        row[0].set_title(title)
        for label, ax in enumerate(row[1:]):
            report.plot_map(results.label_weight.sel(row=label), ax=ax)
            ax.set_title(f"first seed, label {label}")
    study.draw("learned-labels", figure)


def parity_without_steps(study: Study, with_steps: jaxattn.Run) -> None:
    encodings = ["ape", "rpe", "ipe"]
    run = trained(study, "parity-control", {f"sweep.{ENCODING}": encodings})
    for encoding in encodings:
        best = by_scale(run, encoding).isel(step=-1).max("member", skipna=False)
        claim = f"6. Parity without steps, {encoding.upper()}, best seed"
        start = untrained(by_scale(run, encoding), 5)
        study.check(f"{claim}: scale 5", best.sel(scale=5), ">=", 0.95, start, role="premise")
        stepwise = {"IPE, with the steps": final(by_scale(with_steps)).sel(scale=20)}
        study.check(f"{claim}: scale 20", best.sel(scale=20), "<", 0.65, stepwise)
    study.draw("control", report.plot_scales(run.metrics, run.phases()))
