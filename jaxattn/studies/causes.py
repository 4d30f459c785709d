"""What causes the demo's transition: which heads, from which step on, and which programs."""

from typing import Any

import numpy as np
import xarray as xr

import jaxattn
from jaxattn import report
from jaxattn.analysis.arms.decided import decided_share
from jaxattn.runs.attribution.sums import z_score
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study, report_delays

SEEDS = 6
RECIPE = {"model.position.base": 100, "evaluate.probes": [], "checkpoint.every": 20}
FORKED = {"train.steps": 2200, "checkpoint.every": 100}
START = "heuristic_end"
DONOR = "transition_step"
FORK_STEPS = (0, 150, 300, 600)
REPEATS = 3
WINDOW = 100
SHUFFLES = 200
CLEAR = 3  # In standard deviations of the shuffled sums.


def conduct(study: Study) -> None:
    run = study.train("binding", RECIPE, seeds=SEEDS)
    needed_heads(study.on(Finding.NEEDED_HEADS), run)
    when_decided(study.on(Finding.DECIDED_EARLY), run)
    pushing_programs(study.on(Finding.HARD_PROGRAMS), run)


def needed_heads(study: Study, run: jaxattn.Run) -> None:
    """In each layer, the top head by patching at the end, and as its placebo the other one."""
    layers = range(run.settings["model"]["layers"])
    arms: dict[str, Any] = {}
    for layer in layers:
        for role in ("top", "placebo"):
            heads = {"probe": "patch", "layer": layer, "placebo": role == "placebo"}
            steering = [{"name": "freeze", "heads": heads}]
            arms[f"freeze L{layer} {role}"] = {"train.steering": steering}
            arms[f"graft L{layer} {role}"] = {"graft": {"heads": heads, "step": DONOR}}
    out = study.folder / "heads"
    fork = run.fork(START, FORKED, arms=arms, out=out, progress=study.progress)
    comparison = fork.compare()
    report_delays(study, "1. Delay against the control", comparison)

    confidence = 1 - 0.05 / len(layers)  # Any of the layers may pass.
    figure, axes = report.panels(2, 2)
    for (change, sign), row in zip({"freeze": 1, "graft": -1}.items(), axes, strict=True):
        beyond = {}
        for layer in layers:
            placebo = f"{change} L{layer} placebo"
            table = fork.compare(control=placebo, confidence=confidence)
            top = table.sel(arm=f"{change} L{layer} top")
            beyond[f"layer {layer}"] = sign * np.array([top.low, top.high])
        way = "delays" if sign > 0 else "advances"
        claim = f"1. Steps by which a {change} of a top head surely {way} it beyond its placebo"
        least = {layer: bounds.min() for layer, bounds in beyond.items()}
        reverse = {"the placebo beyond the top head": max(-one.max() for one in beyond.values())}
        best = max(least.values())
        study.check(f"{claim}, in the best layer", best, ">", 0, reverse)
        study.report(f"{claim}, by layer", least)
        shown = ["control", *(arm for arm in arms if arm.startswith(change))]
        report.plot_comparison(comparison.sel(arm=shown), row)
    study.draw("heads", figure)


def when_decided(study: Study, run: jaxattn.Run) -> None:
    out = study.folder / "repeats"
    fork = run.fork(FORK_STEPS, FORKED, repeats=REPEATS, out=out, progress=study.progress)
    comparison = fork.compare()
    shares = comparison[["decided_share", "decided_low", "decided_high"]].isel(arm=0, drop=True)
    study.report("2. Decided share of the transition", shares.to_dataarray("figure"))
    halfway = fork.compare(systematic=0.5, locate=False).decided_share.isel(arm=0, drop=True)
    study.report("2. Decided share of the step at which half of the hard ones are right", halfway)

    step = FORK_STEPS[1]
    repeats = [one for one in fork.phases() if one.settings["fork_step"] == step]
    turns = np.log([one.transition_step or FORKED["train.steps"] for one in repeats])
    random = np.random.RandomState(0)
    shuffled = [random.permutation(turns).reshape(-1, REPEATS) for _ in range(SHUFFLES)]
    lows = [decided_share(list(by_parent))[1] for by_parent in shuffled]
    control = {"repeats shuffled among parents": np.median(lows)}
    claim = "2. The lower end of the decided share at the second fork step"
    lower_end = shares.decided_low.sel(fork_step=step)
    study.check(claim, lower_end, ">", 0.5, control)
    ends = np.array([timeline.heuristic_end or 0 for timeline in run.phases()])
    claim = "2. Share of seeds that still follow a shortcut at that step"
    at_last = {"at the last fork step": np.mean(ends > FORK_STEPS[-1])}
    study.check(claim, np.mean(ends > step), ">", 0.5, at_last, role="premise")
    study.draw("decided", report.plot_decided(comparison))


def pushing_programs(study: Study, run: jaxattn.Run) -> None:
    """Over the steps that follow each seed's heuristic phase."""
    found = []
    for timeline in run.phases():
        start = timeline.heuristic_end or 0
        found.append(run.attribute(start, start + WINDOW, timeline.member, target="hard_loss"))
    checks = ["retraining_correlation", "gradient_product_correlation"]
    sums = ["influence_by_shortcut", "influence_by_depth"]
    by_seed = xr.concat([results[[*checks, *sums]] for results in found], "seed")
    exact = by_seed.retraining_correlation
    products = by_seed.gradient_product_correlation
    claim = "3. Rank correlation with real retrainings"
    control = {"gradient products": products.median()}
    study.check(f"{claim}, in the median seed", exact.median(), ">=", 0.8, control, role="premise")
    study.report(f"{claim}, beside that of gradient products", exact, products)
    for name in sums:
        study.report(f"3. Median {name.replace('_', ' ')}", by_seed[name].median("seed"))

    random = np.random.RandomState(0)
    real = [is_pushed_by_hard_ones(results, results.influence.values) for results in found]
    control_seeds = [
        is_pushed_by_hard_ones(results, random.permutation(results.influence.values))
        for results in found
    ]
    claim = "3. Share of seeds in which hard programs clearly help, and line 1's clearly harm"
    control = {"influences shuffled among programs": np.mean(control_seeds)}
    study.check(claim, np.mean(real), ">=", 5 / 6, control)
    study.draw("programs", report.plot_influence(found[0]))


def is_pushed_by_hard_ones(results: xr.Dataset, influence: np.ndarray) -> bool:
    """A seed whose check by retraining failed has no influences, and counts against."""
    line_1 = results.answered_by_line_1.values
    is_hard = ~line_1 & ~results.answered_by_line_2.values
    return z_score(influence, is_hard) < -CLEAR and z_score(influence, line_1) > CLEAR
