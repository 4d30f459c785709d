"""Positional against symbolic heads on multi-hop tasks. After Urrutia et al. (2605.31558)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr

import jaxattn
from jaxattn import report, tasks, theory
from jaxattn.runtime.randomness import seeded_key
from jaxattn.settings.phases import CLEARANCE
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study, learnt_at, trained_and_untrained

SEEDS = 4
TRAINED_LENGTH = 17
# Extra tokens, and how many examples are evaluated with them.
EXAMPLES = {0: 1024, 30: 1024, 100: 1024, 300: 256, 1000 - TRAINED_LENGTH: 128}
DECOYS = 3
IN_TURN = 0.2  # Of the steps that 4 hops take to learn, the share that follows the learning of 1.
# The paper's recipe with half its layers and half its width, which two cores can train.
GPT_J = {
    "model": {"layers": 6, "width": 64, "mlp_width": 256},
    "train": {"steps": 2500, "learning_rate": 2e-3, "warmup_steps": 250},
    "evaluate": {"growth": 0.5, "examples": 1024, "probes": []},
    "checkpoint.every": 10,
}


def conduct(study: Study) -> None:
    runs = {name: study.train(name, {}, seeds=SEEDS) for name in ("number", "letter")}
    for finding in (Finding.HEAD_KINDS, Finding.HOP_ORDER, Finding.SYMBOLIC_REACH):
        both_are_learnt(study.on(finding), runs)
    head_kinds(study.on(Finding.HEAD_KINDS), runs)
    hop_order(study.on(Finding.HOP_ORDER), runs)
    longer_inputs(study.on(Finding.SYMBOLIC_REACH), runs)
    why_number_fails(study.on(Finding.SYMBOLIC_REACH), runs["number"])
    mechanisms(study.on(Finding.BOUNDS))


def median(values: xr.DataArray) -> xr.DataArray:
    return values.median("member", skipna=False)


def shortcut_accuracy(examples: Any) -> float:
    return float(np.mean(examples.heuristics["unique_letter"] == examples.answer))


def both_are_learnt(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    for name, run in runs.items():
        worst, control = trained_and_untrained(median(run.metrics.accuracy_by_hops).min("hops"))
        shortcut = {"shortcut": shortcut_accuracy(run.examples)} if name == "letter" else {}
        claim = f"1. {name.capitalize()}: accuracy at its worst hop count"
        study.check(claim, worst, ">=", 0.97, control | shortcut, role="premise")


def head_kinds(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    def pure(name: str, high: str, low: str, suffix: str = "") -> xr.DataArray:
        """How many heads of one kind the median member ends with."""
        last = runs[name].metrics.isel(step=-1)
        is_pure = (last[high + suffix] >= 0.9) & (last[low + suffix] <= 0.1)
        return median((is_pure & (last.swappable_attention >= 0.1)).sum(["layer", "head"]))

    kinds = {"number": ("positional", "symbolic"), "letter": ("symbolic", "positional")}
    figure, axes = report.panels(2, 3)
    for (name, run), sign, row in zip(runs.items(), (1, -1), axes, strict=True):
        kind = kinds[name]
        metrics = run.metrics
        timeline = run.phases()[0]
        claim = f"2. {name.capitalize()}"
        shuffled = {"shuffled": pure(name, *kind, "_shuffled")}
        study.check(f"{claim}: pure {kind[0]} heads", pure(name, *kind), ">=", 1, shuffled)
        clear = median((sign * metrics.clearance >= CLEARANCE).sum(["layer", "head"]))
        count, untrained = trained_and_untrained(clear)
        study.check(f"{claim}: heads that stand clear as {kind[0]}", count, ">=", 1, untrained)

        report.plot_strata(metrics, timeline, "hops", row[0])
        row[0].set_title(name)
        for score, ax in zip(("positional", "symbolic"), row[1:], strict=True):
            report.plot_head_scores(metrics, timeline, score, ax)
            last = (
                median(metrics[one].isel(step=-1, head=0)) for one in (score, f"{score}_shuffled")
            )
            study.report(f"6. {name.capitalize()}: final {score} score, and shuffled", *last)
        on_chain = run.replay("role_attention", [run.steps[-1]]).isel(step=0, head=0)
        roles = on_chain.sel(role=["hop_1", "target"])
        claim = f"6. {name.capitalize()}: the query's attention by role, and uniform attention"
        study.report(claim, median(roles.role_attention), median(roles.role_attention_uniform))
    study.draw("hops-and-heads", figure)
    number, letter = (pure(name, *kinds["number"]) for name in runs)
    study.check("2. Letter: pure positional heads", letter, "<=", 0, {"Number": number})


def hop_order(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    steps = {}
    shares = {}
    for name, run in runs.items():
        own = steps[name] = {n: np.median(learnt_at(run.phases(), "hops", n)) for n in range(1, 5)}
        shares[name] = 1 - own[1] / own[4]
        claim = f"6. {name.capitalize()}: the step at which each hop count is learnt"
        study.report(claim, {f"{hops} hops": step for hops, step in own.items()})
    lag, other = (own[4] - own[1] for own in steps.values())
    claim = "steps from learning 1 hop to learning 4"
    study.check(f"3. Number: {claim}", lag, ">", 0, {"Letter": other}, role="context")
    claim = f"{claim}, as a share of all"
    (number, letter) = shares.values()
    study.check(f"3. Number: {claim}", number, ">=", IN_TURN, {"Letter": letter})
    study.check(f"3. Letter: {claim}", letter, "<", IN_TURN, {"Number": number})


def with_extra_tokens(run: jaxattn.Run, extra: int, probes: Any, changes: dict) -> xr.Dataset:
    changes = changes | {"task.extra_tokens": extra, "evaluate.examples": EXAMPLES[extra]}
    found = run.replay(probes, [run.steps[-1]], overrides=changes).isel(step=0)
    return found.expand_dims(length=[TRAINED_LENGTH + extra])


def longer_inputs(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    probes = ["accuracy", {"name": "discrepancy", "examples": 32}]
    changes = {"number": {}, "letter": {"task.decoys": DECOYS}}
    results = {
        name: xr.concat(
            [with_extra_tokens(run, n, probes, changes[name]) for n in EXAMPLES], "length"
        )
        for name, run in runs.items()
    }
    accuracy = {name: median(got.accuracy) for name, got in results.items()}
    number, letter = (one.sel(length=TRAINED_LENGTH + 100) for one in accuracy.values())
    undecoyed = median(with_extra_tokens(runs["letter"], 100, "accuracy", {}).accuracy).squeeze()
    claim = "4. With 100 extra tokens: letter - number accuracy"
    shortcuts = {}
    for decoys in (0, DECOYS):
        batch = partial(tasks.Letter(extra_tokens=100, decoys=decoys).batch, size=1024)
        shortcuts[decoys] = shortcut_accuracy(jax.jit(batch)(seeded_key(study.seed)))
    control = {"Letter's shortcut": shortcuts[0] - number}
    study.check(claim, undecoyed - number, ">=", 0.2, control, role="context")
    # With decoys the shortcut still gets a quarter, so the lead must be wider than that.
    claim = "4. With 100 extra tokens and decoys: letter - number accuracy"
    study.check(
        claim, letter - number, ">=", 0.5, {"Letter's shortcut": shortcuts[DECOYS] - number}
    )
    study.report(
        "4. Letter with 100 extra tokens: accuracy, and that of its shortcut",
        {"no decoys": undecoyed, "decoys": letter},
        {"no decoys": shortcuts[0], "decoys": shortcuts[DECOYS]},
    )

    figure, axes = report.panels(1, 3)
    axes[0].axhline(shortcuts[DECOYS], color="black", linestyle=":", label="letter's shortcut")
    report.plot_curves({name: got.accuracy for name, got in results.items()}, "length", axes[0])
    for (name, got), ax in zip(results.items(), axes[1:], strict=True):
        gaps = got.discrepancy.isel(head=0)
        study.report(f"6. {name.capitalize()}: accuracy by length", accuracy[name])
        claim = f"6. {name.capitalize()}: weakest layer's discrepancy by length"
        study.report(claim, median(gaps.min("layer")))
        report.plot_curves(
            {f"layer {n}": gaps.sel(layer=n) for n in gaps.layer.values}, "length", ax
        )
        ax.set(title=name, yscale="log")
    for ax in axes:
        ax.set_xscale("log")
    study.draw("length", figure)


def why_number_fails(study: Study, run: jaxattn.Run) -> None:
    """The paper's Number model is 0.74 right at 100 tokens. Is it our recipe, or the far keys?"""

    def accuracy(trained: jaxattn.Run, extra: int, changes: dict) -> xr.DataArray:
        return median(with_extra_tokens(trained, extra, "accuracy", changes).accuracy).squeeze()

    near = {"model.windows": [TRAINED_LENGTH] * run.settings["model"]["layers"]}
    study.report(
        "4. Number with 100 extra tokens: accuracy if keys further than in training are hidden",
        {"hidden": accuracy(run, 100, near)},
        {"seen": accuracy(run, 100, {})},
    )
    gpt_j = study.train("number-paper", GPT_J, seeds=3, label="number-gpt-j")
    claim = "4. Number under the paper's recipe at half size: accuracy"
    fitted, untrained = trained_and_untrained(median(gpt_j.metrics.accuracy))
    study.report(f"{claim} at 17 tokens", {"trained": fitted}, untrained)
    measured = accuracy(gpt_j, 100, {})
    guess = {"guessing": gpt_j.examples.chance}
    study.check(
        f"{claim} with 100 extra tokens", measured, ">=", 0.5, guess, role="context", expected=False
    )


def mechanisms(study: Study) -> None:
    lengths = range(2, 101)
    (figure, axes) = report.panels(1, 2)
    cases: list[tuple[type[tasks.Number | tasks.Letter], Callable, xr.Dataset]] = [
        (tasks.Number, theory.solve_number, theory.index_discrepancy(lengths)),
        (tasks.Letter, theory.solve_letter, theory.retrieval_discrepancy(lengths)),
    ]
    for (kind, solve, gaps), ax in zip(cases, axes, strict=True):
        claim = f"5. {kind.name.capitalize()} mechanism"
        lengthened = [kind(extra_tokens=n - TRAINED_LENGTH) for n in (17, 100)]
        solved = min(share_solved(task, solve, study.seed) for task in lengthened)
        guess = {"guessing a target": 1 / kind().targets}
        study.check(
            f"{claim}: chains solved at 17 and 100 tokens", solved, ">=", 1, guess, role="premise"
        )
        ratio = (gaps / gaps.bound).max("length")
        claim = f"{claim}: discrepancy / bound up to 100 tokens"
        # The paper states its bounds for the best input.
        study.check(
            f"{claim}, best input",
            ratio.best,
            "<=",
            1,
            {"worst input": ratio.worst},
            expected=False,
        )
        best = {"best input": ratio.best}
        study.check(f"{claim}, worst input", ratio.worst, "<=", 1, best, role="context")
        if "worst_single_match" in ratio:
            claim = f"{claim}, worst input that the task draws"
            drawn = ratio.worst_single_match
            study.check(claim, drawn, "<=", 1, best, role="context", expected=False)

        report.plot_curves({str(k).replace("_", " "): v for k, v in gaps.items()}, "length", ax)
        ax.set(title=f"{kind.name} mechanism", yscale="log", ylabel="discrepancy")
    study.draw("discrepancy-bounds", figure)


def share_solved(task: jaxattn.Task, solve: Callable, seed: int) -> float:
    def right(examples: jaxattn.Example) -> jax.Array:
        return solve(task, examples.tokens) == examples.answer[:, 0]

    share = jax.jit(lambda key: task.batch(key, 2048).in_batches(right).mean())
    return float(share(seeded_key(seed)))
