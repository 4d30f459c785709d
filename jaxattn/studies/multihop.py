"""Positional against symbolic heads on multi-hop tasks. After Urrutia et al. (2605.31558)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr
from matplotlib.axes import Axes

import jaxattn
from jaxattn import report, tasks, theory
from jaxattn.runtime.randomness import seeded_key
from jaxattn.settings.phases import CLEARANCE
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import (
    Figures,
    Study,
    at_the_end,
    learnt_at,
    median,
    trained_and_untrained,
)

SEEDS = 4
TRAINED_LENGTH = 17
# Extra tokens, and how many examples are evaluated with them.
EXAMPLES = {0: 1024, 30: 1024, 100: 1024, 300: 256, 1000 - TRAINED_LENGTH: 128}
DECOYS = 3
# The score that should be high in each task's heads, and the one that should be low.
KINDS = {"number": ("positional", "symbolic"), "letter": ("symbolic", "positional")}
IN_TURN = 0.2  # Of the steps that 4 hops take to learn, the share that follows the learning of 1.
LEAD = 0.5  # With decoys Letter's shortcut still gets a quarter, so its lead must be wider.


def conduct(study: Study) -> None:
    runs = {name: study.train(name, {}, seeds=SEEDS) for name in KINDS}
    trained_models(study, runs, LEAD)
    mechanisms(study)


def trained_models(study: Study, runs: dict[str, jaxattn.Run], least_lead: float) -> None:
    for finding in (Finding.HEAD_KINDS, Finding.HOP_ORDER, Finding.SYMBOLIC_REACH):
        both_are_learnt(study.on(finding), runs)
    head_kinds(study.on(Finding.HEAD_KINDS), runs)
    hop_order(study.on(Finding.HOP_ORDER), runs)
    longer_inputs(study.on(Finding.SYMBOLIC_REACH), runs, least_lead)
    without_far_keys(study.on(Finding.SYMBOLIC_REACH), runs["number"])


def shortcut_accuracy(examples: Any) -> float:
    return float(np.mean(examples.heuristics["unique_letter"] == examples.answer))


def both_are_learnt(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    for name, run in runs.items():
        by_hops = median(run.metrics.accuracy_by_hops)
        worst, untrained = trained_and_untrained(by_hops.min("hops"))
        control: Figures = untrained
        if name == "letter":
            control = {**untrained, "shortcut": shortcut_accuracy(run.examples)}
        claim = f"1. {name.capitalize()}: accuracy at its worst hop count"
        study.check(claim, worst, ">=", 0.97, control, role="premise")


def count_pure_heads(run: jaxattn.Run, high: str, low: str) -> xr.DataArray:
    """Count the heads with which the median member ends high in one score and low in the other."""
    last = run.metrics.isel(step=-1)
    is_pure = (last[high] >= 0.9) & (last[low] <= 0.1) & (last.swappable_attention >= 0.1)
    return median(is_pure.sum(["layer", "head"]))


def head_kinds(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    figure, axes = report.panels(2, 3)
    for (name, run), row in zip(runs.items(), axes, strict=True):
        high, low = KINDS[name]
        metrics = run.metrics
        claim = f"2. {name.capitalize()}"
        pure = count_pure_heads(run, high, low)
        shuffled = count_pure_heads(run, f"{high}_shuffled", f"{low}_shuffled")
        study.check(f"{claim}: pure {high} heads", pure, ">=", 1, {"shuffled": shuffled})
        clearance = metrics.clearance if high == "positional" else -metrics.clearance
        clear_heads = (clearance >= CLEARANCE).sum(["layer", "head"])
        count, untrained = trained_and_untrained(median(clear_heads))
        study.check(f"{claim}: heads that stand clear as {high}", count, ">=", 1, untrained)
        report_heads(study, name, run)

        timeline = run.phases()[0]
        report.plot_strata(metrics, timeline, "hops", row[0])
        row[0].set_title(name)
        report.plot_head_scores(metrics, timeline, "positional", row[1])
        report.plot_head_scores(metrics, timeline, "symbolic", row[2])
    study.draw("hops-and-heads", figure)

    number = count_pure_heads(runs["number"], high="positional", low="symbolic")
    letter = count_pure_heads(runs["letter"], high="positional", low="symbolic")
    study.check("2. Letter: pure positional heads", letter, "<=", 0, {"Number": number})


def report_heads(study: Study, name: str, run: jaxattn.Run) -> None:
    last = run.metrics.isel(step=-1, head=0)
    for score in ("positional", "symbolic"):
        claim = f"6. {name.capitalize()}: final {score} score, and shuffled"
        study.report(claim, median(last[score]), median(last[f"{score}_shuffled"]))
    roles = at_the_end(run, "role_attention").isel(head=0).sel(role=["hop_1", "target"])
    claim = f"6. {name.capitalize()}: the query's attention by role, and uniform attention"
    study.report(claim, median(roles.role_attention), median(roles.role_attention_uniform))


def hop_order(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    lags = {}
    shares = {}
    for name, run in runs.items():
        timelines = run.phases()
        steps = {hops: np.median(learnt_at(timelines, "hops", hops)) for hops in range(1, 5)}
        lags[name] = steps[4] - steps[1]
        shares[name] = 1 - steps[1] / steps[4]
        claim = f"6. {name.capitalize()}: the step at which each hop count is learnt"
        study.report(claim, {f"{hops} hops": step for hops, step in steps.items()})
    claim = "steps from learning 1 hop to learning 4"
    control = {"Letter": lags["letter"]}
    study.check(f"3. Number: {claim}", lags["number"], ">", 0, control, role="context")
    claim = f"{claim}, as a share of all"
    number = shares["number"]
    letter = shares["letter"]
    study.check(f"3. Number: {claim}", number, ">=", IN_TURN, {"Letter": letter})
    study.check(f"3. Letter: {claim}", letter, "<", IN_TURN, {"Number": number})


def with_extra_tokens(run: jaxattn.Run, extra: int, probes: Any, changes: dict) -> xr.Dataset:
    changes = changes | {"task.extra_tokens": extra, "evaluate.examples": EXAMPLES[extra]}
    results = at_the_end(run, probes, overrides=changes)
    return results.expand_dims(length=[TRAINED_LENGTH + extra])


def accuracy_with_100_extra_tokens(run: jaxattn.Run, changes: dict) -> xr.DataArray:
    results = with_extra_tokens(run, 100, "accuracy", changes)
    return median(results.accuracy).squeeze()


def shortcut_with_100_extra_tokens(decoys: int, seed: int) -> float:
    task = tasks.Letter(extra_tokens=100, decoys=decoys)
    examples = jax.jit(partial(task.batch, size=1024))(seeded_key(seed))
    return shortcut_accuracy(examples)


def longer_inputs(study: Study, runs: dict[str, jaxattn.Run], least_lead: float) -> None:
    probes = ["accuracy", {"name": "discrepancy", "examples": 32}]
    changes = {"number": {}, "letter": {"task.decoys": DECOYS}}
    by_task = {}
    for name, run in runs.items():
        by_length = [with_extra_tokens(run, extra, probes, changes[name]) for extra in EXAMPLES]
        by_task[name] = xr.concat(by_length, "length")
    accuracy = {name: median(results.accuracy) for name, results in by_task.items()}

    number = accuracy["number"].sel(length=TRAINED_LENGTH + 100)
    letter = {
        "no decoys": accuracy_with_100_extra_tokens(runs["letter"], {}),
        "decoys": accuracy["letter"].sel(length=TRAINED_LENGTH + 100),
    }
    shortcut = {
        "no decoys": shortcut_with_100_extra_tokens(0, study.seed),
        "decoys": shortcut_with_100_extra_tokens(DECOYS, study.seed),
    }
    claim = "4. With 100 extra tokens: letter - number accuracy"
    control = {"Letter's shortcut": shortcut["no decoys"] - number}
    study.check(claim, letter["no decoys"] - number, ">=", 0.2, control, role="context")
    claim = "4. With 100 extra tokens and decoys: letter - number accuracy"
    control = {"Letter's shortcut": shortcut["decoys"] - number}
    study.check(claim, letter["decoys"] - number, ">=", least_lead, control)
    claim = "4. Letter with 100 extra tokens: accuracy, and that of its shortcut"
    study.report(claim, letter, shortcut)

    figure, axes = report.panels(1, 3)
    axes[0].axhline(shortcut["decoys"], color="black", linestyle=":", label="letter's shortcut")
    curves = {name: results.accuracy for name, results in by_task.items()}
    report.plot_curves(curves, "length", axes[0])
    for (name, results), ax in zip(by_task.items(), axes[1:], strict=True):
        gaps = results.discrepancy.isel(head=0)
        study.report(f"6. {name.capitalize()}: accuracy by length", accuracy[name])
        claim = f"6. {name.capitalize()}: weakest layer's discrepancy by length"
        study.report(claim, median(gaps.min("layer")))
        curves = {f"layer {layer}": gaps.sel(layer=layer) for layer in gaps.layer.values}
        report.plot_curves(curves, "length", ax)
        ax.set(title=name, yscale="log")
    for ax in axes:
        ax.set_xscale("log")
    study.draw("length", figure)


def without_far_keys(study: Study, run: jaxattn.Run) -> None:
    near = {"model.windows": [TRAINED_LENGTH] * run.settings["model"]["layers"]}
    study.report(
        "4. Number with 100 extra tokens: accuracy if keys further than in training are hidden",
        {"hidden": accuracy_with_100_extra_tokens(run, near)},
        control={"seen": accuracy_with_100_extra_tokens(run, {})},
    )


def mechanisms(study: Study) -> None:
    lengths = range(2, 101)
    figure, axes = report.panels(1, 2)
    index_bound(study.on(Finding.INDEX_BOUND), theory.index_discrepancy(lengths), axes[0])
    on_retrieval = study.on(Finding.RETRIEVAL_BOUND)
    retrieval_bound(on_retrieval, theory.retrieval_discrepancy(lengths), axes[1])
    study.draw("discrepancy-bounds", figure)


def solves_chains(study: Study, kind: type[tasks.Number | tasks.Letter], solve: Callable) -> None:
    lengthened = [kind(extra_tokens=length - TRAINED_LENGTH) for length in (17, 100)]
    solved = min(share_solved(task, solve, study.seed) for task in lengthened)
    claim = f"5. {kind.name.capitalize()} mechanism: chains solved at 17 and 100 tokens"
    study.check(claim, solved, ">=", 1, {"guessing a target": 1 / kind().targets}, role="premise")


def index_bound(study: Study, gaps: xr.Dataset, ax: Axes) -> None:
    """The paper states this bound for the best input."""
    solves_chains(study, tasks.Number, theory.solve_number)
    ratio = (gaps / gaps.bound).max("length")
    claim = "5. Number mechanism: discrepancy / bound up to 100 tokens"
    study.check(f"{claim}, as stated", ratio.best, "<=", 1, {"worst input": ratio.worst})
    control = {"best input": ratio.best}
    study.check(f"{claim}, for the worst input", ratio.worst, "<=", 1, control, role="context")
    draw_gaps(gaps, "Number mechanism", ax)


def retrieval_bound(study: Study, gaps: xr.Dataset, ax: Axes) -> None:
    """The proof of this bound takes the worst rival to a letter that occurs once."""
    solves_chains(study, tasks.Letter, theory.solve_letter)
    stated = (gaps / gaps.bound).max("length")
    corrected = (gaps / gaps.corrected_bound).max("length").round(9)  # Two tokens attain it.
    claim = "5. Letter mechanism: discrepancy / bound up to 100 tokens"
    control = {"the weakest rival": stated.best}
    study.check(f"{claim}, as stated", stated.worst_single_match, "<=", 1, control)
    study.check(
        f"{claim}, with n - 1 for n",
        corrected.worst_single_match,
        "<=",
        1,
        control={"the weakest rival": corrected.best},
        condition="with the farthest key at n - 1, not n",
    )
    draw_gaps(gaps, "Letter mechanism", ax)


def draw_gaps(gaps: xr.Dataset, title: str, ax: Axes) -> None:
    curves = {str(case).replace("_", " "): curve for case, curve in gaps.items()}
    report.plot_curves(curves, "length", ax)
    ax.set(title=title, yscale="log", ylabel="discrepancy")


def share_solved(task: jaxattn.Task, solve: Callable, seed: int) -> float:
    def is_right(examples: jaxattn.Example) -> jax.Array:
        return solve(task, examples.tokens) == examples.answer[:, 0]

    @jax.jit
    def share(key: jax.Array) -> jax.Array:
        return task.batch(key, 2048).in_batches(is_right).mean()

    return float(share(seeded_key(seed)))
