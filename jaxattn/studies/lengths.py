"""Which position encodings generalise past their training scale. After Chen et al. (2510.04130)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

import jaxattn
from jaxattn import report, tasks, theory
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study, learnt_at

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
SELECTS = ("select-first", "select-middle", "select-last")
# Each target's weights, its LRC up to row 20, and the largest error under APE, RPE and the ideal.
POLA: dict[str, tuple[Callable[[int, int], float], list[int]]] = {
    "x_i + 2 x_(i-1)": (lambda i, j: {0: 1, 1: 2}.get(i - j, 0), [2, 2, 0, 0]),
    "x_1 + x_i": (lambda i, j: j in (1, i), [1, 1, 1, 0]),
    "sum of j x_j": (lambda i, j: j, [20, 20, 17, 20]),
}


def conduct(study: Study) -> None:
    without_training(study.on(Finding.IPE_SUCCEEDS))
    hinted = {name: trained(study, name, {}) for name in SEVEN}
    ideal(study.on(Finding.IPE_SUCCEEDS), hinted)
    aligned = {
        name: trained(study, name, {"task.form": "aligned", f"sweep.{ENCODING}": names}, "-aligned")
        for name, names in ALIGNED.items()
    }
    baselines(study, aligned)
    convergence(study.on(Finding.SCALE_HINT), hinted, aligned)
    hint_on_the_same_inputs(study.on(Finding.SCALE_HINT))
    learned(study.on(Finding.LEARNED_LABELS))
    control(study.on(Finding.OPERATORS), hinted["parity"])


def trained(study: Study, preset: str, changes: dict[str, Any], suffix: str = "") -> jaxattn.Run:
    """Opened afresh, so that the compiled code of some 30 models does not stay in memory."""
    return jaxattn.open_run(study.train(preset, changes, seeds=SEEDS, label=preset + suffix).path)


def by_scale(run: jaxattn.Run, encoding: str | None = None) -> xr.DataArray:
    """Exact match over member, step and scale."""
    accuracy = run.metrics.accuracy_by_scale.rename("exact match")
    return accuracy[accuracy[ENCODING] == encoding] if encoding else accuracy


def final(accuracy: xr.DataArray) -> xr.DataArray:
    return accuracy.isel(step=-1).median("member", skipna=False)


def untrained(accuracy: xr.DataArray, scale: int) -> dict[str, xr.DataArray]:
    return {f"untrained, at scale {scale}": final(accuracy.isel(step=[0])).sel(scale=scale)}


def without_training(study: Study) -> None:
    for name, (target, expected) in POLA.items():
        labels: dict[str, Callable] = {
            "APE": lambda i, j: (i, j),
            "RPE": lambda i, j: i - j,
            "ideal": target,
        }
        found: dict[str, Any] = {"LRC": theory.linear_complexity(target, 20)}
        found |= {k: theory.fit_pola(target, label).error.max() for k, label in labels.items()}
        study.report(f"5. POLA, {name}: LRC and largest errors", found)
        distance = np.abs(np.array(list(found.values())) - expected).max()
        ideal_only = {"if every encoding were exact": max(expected[1:])}
        claim = f"5. POLA, {name}: distance from {expected}"
        study.check(claim, distance, "<=", 1e-9, ideal_only, role="context")

    kinds = [getattr(tasks, name.title().replace("-", "")) for name in (*SEVEN, *SELECTS)]
    every = [kind() for kind in kinds] + [kind(form="aligned") for kind in kinds[: len(SEVEN)]]
    accepted = [bool(theory.check_relation(task)) for task in every]
    rejected = [not theory.check_relation(task, shifted(task)) for task in every]
    for claim, share, control in [
        (
            "5. Ideal relations that the checker accepts",
            accepted,
            {"shifted": 1 - np.mean(rejected)},
        ),
        (
            "5. The same, shifted by a place, that it rejects",
            rejected,
            {"ideal": 1 - np.mean(accepted)},
        ),
    ]:
        study.check(claim, np.mean(share), ">=", 1, control, role="premise")
    counted = [*every[: len(kinds)], tasks.ParityControl()]
    operators = {task.name: theory.check_relation(task).operators[20] for task in counted}
    study.report("5. Operators needed up to scale 20", operators)


def shifted(task: Any) -> Callable:
    label = task.relation.label
    return lambda i, j, n: label(i, j + 1, n) if task.form == "hinted" else label(i, j + 1)


def ideal(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    curves = {}
    for name, run in runs.items():
        larger = [
            run.replay("accuracy", [run.steps[-1]], overrides={"task.test_scales": [scale]})
            for scale in (20, 100)
        ]
        parts = [
            by_scale(run).drop_sel(scale=20).isel(step=[-1]),
            *(one.accuracy_by_scale for one in larger),
        ]
        accuracy = curves[name] = xr.concat(parts, "scale")
        for number, scale in [(1, 20), (7, 100)]:
            claim = f"{number}. IPE with a hint, {name}: scale {scale}"
            measured = final(accuracy).sel(scale=scale)
            study.check(claim, measured, ">=", 0.95, untrained(by_scale(run), 20))
    worst = {name: curve.sel(scale=100).min(skipna=False) for name, curve in curves.items()}
    study.report("7. IPE with a hint at scale 100: the worst seed", worst)

    for name in SEVEN[-3:]:  # In base 3, the lone digit is only ever 1 or 2.
        decimal = by_scale(trained(study, name, {"task.base": 10}, "-base-10"))
        claim = f"1. IPE with a hint, {name} in base 10: scale 20"
        measured = final(decimal).sel(scale=20)
        start = untrained(decimal, 20)
        study.check(claim, measured, ">=", 0.95, start, expected=name == "addition")
        curves[f"{name}, base 10"] = decimal.isel(step=-1)
    figure, ax = report.panels(1, 1)
    ax.set(xscale="log", ylim=(-0.02, 1.02), title="IPE with a hint, trained to scale 5")
    ax.set_xticks([5, 10, 20, 100], ["5", "10", "20", "100"])
    study.draw("ideal", report.plot_curves(curves, "scale", ax))

    figure, axes = report.panels(2, 4)
    example = {"task.test_scales": [5], "evaluate.examples": 1}
    for (name, run), ax in zip(runs.items(), axes.flat, strict=False):
        report.plot_map(run.replay("labels", [0], [0], overrides=example).label.squeeze(), ax=ax)
        ax.set_title(f"{name}, scale 5")
    axes[-1, -1].remove()
    study.draw("ideal-labels", figure)


def baselines(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    def last(name: str, encoding: str, scale: int = 20) -> xr.DataArray:
        return final(by_scale(runs[name], encoding)).sel(scale=scale)

    on_ape = study.on(Finding.APE_FAILS)
    study = study.on(Finding.IPE_SUCCEEDS)
    for name in ("copy", "shift", "parity"):
        claim = f"2. APE, aligned {name}"
        start = untrained(by_scale(runs[name], "ape"), 5)
        on_ape.check(f"{claim}: scale 5", last(name, "ape", 5), ">=", 0.95, start, role="premise")
        on_ape.check(f"{claim}: scale 20", last(name, "ape"), "<=", 0.1, {"IPE": last(name, "ipe")})
    for name in ("reverse", "shift"):
        lead, other = (last(name, encoding) - last(name, "rpe") for encoding in ("ipe", "ape"))
        study.check(
            f"3. IPE - RPE, aligned {name}: scale 20", lead, ">=", 0.5, {"APE - RPE": other}
        )
    for name in ("copy", "parity"):  # Their operands lie at fixed offsets, so RPE has the labels.
        claim = f"3. RPE, aligned {name}: scale 20"
        ape = {"APE": last(name, "ape")}
        study.check(claim, last(name, "rpe"), ">=", 0.95, ape, role="context", expected=False)

    figure, axes = report.panels(1, len(runs))
    for (name, run), ax in zip(runs.items(), axes, strict=True):
        report.plot_scales(run.metrics, run.phases(), ax)
        ax.set_title(f"{name}, aligned")
        medians = by_scale(run).isel(step=-1).groupby(ENCODING).median(skipna=False)
        study.report(f"8. Aligned {name}", medians)
    study.draw("aligned", figure)


def convergence(
    study: Study, hinted: dict[str, jaxattn.Run], aligned: dict[str, jaxattn.Run]
) -> None:
    figure, axes = report.panels(2, len(aligned))
    for name, column in zip(aligned, axes.T, strict=True):
        forms = {"hinted": (hinted[name], None), "aligned": (aligned[name], "ipe")}
        steps = {}
        for scale, ax in zip((5, 20), column, strict=True):
            curves = {form: by_scale(*source).sel(scale=scale) for form, source in forms.items()}
            for form, curve in curves.items():
                each = learnt_at(forms[form][0].phases(), "scale", scale)[curve.member.values]
                steps[f"{form}, scale {scale}"] = np.median(each)
            report.plot_curves(curves, "step", ax)
            ax.set(title=f"IPE, {name}, scale {scale}", ylim=(-0.02, 1.02))
        study.report(f"8. IPE, {name}: the step from which 90% are right", steps)
    study.draw("convergence", figure)


def hint_on_the_same_inputs(study: Study) -> None:
    """The hinted form is also the shorter, so only this comparison is of the hint alone."""
    changes: dict[str, Any] = {ENCODING: "rpe", f"sweep.{HINT}": [None, 3]}
    changes |= {"task.test_scales": [5, 10], "evaluate.growth": 0, "evaluate.every": 100}
    accuracy = by_scale(trained(study, "addition", changes, "-rpe")).sel(scale=5)
    has_hint = accuracy[HINT].notnull().values
    curves = {"with the hint": accuracy[has_hint], "without": accuracy[~has_hint]}
    hinted, plain = (curve.mean("step", skipna=False) for curve in curves.values())
    claim = "8. RPE on addition, mean accuracy at scale 5 through training: with the hint - without"
    placebo = {"best - worst seed without": plain.max() - plain.min()}
    study.check(claim, hinted.median() - plain.median(), ">=", 0.1, placebo)
    study.draw("hint", report.plot_curves(curves, "step"))


def learned(study: Study) -> None:
    figure, axes = report.panels(3, 5)
    example = {"task.test_scales": [12], "evaluate.examples": 1}
    for name, row in zip(SELECTS, axes, strict=True):
        run = trained(study, name, {ENCODING: "lbpe"})
        accuracy = by_scale(run)
        claim = f"4. LBPE, {name}"
        fitted, longer = final(accuracy).sel(scale=[5, 20])
        study.check(f"{claim}: scale 5", fitted, ">=", 0.9, untrained(accuracy, 5), role="premise")
        study.check(
            *(f"{claim}: scale 20", longer, ">=", 0.9, untrained(accuracy, 20)),
            condition="for a fixed place or offset, which LBPE gets as inputs",
            expected=name != "select-middle",
        )
        found = run.replay("labels", [run.steps[-1]], [0], overrides=example).squeeze()
        report.plot_scales(run.metrics, run.phases(), row[0])
        row[0].set_title(f"LBPE, {name}")
        for label, ax in enumerate(row[1:]):
            report.plot_map(found.label_weight.sel(row=label), ax=ax)
            ax.set_title(f"first seed, label {label}")
    study.draw("learned-labels", figure)


def control(study: Study, with_steps: jaxattn.Run) -> None:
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
