"""Positional against symbolic heads on multi-hop tasks. After Urrutia et al. (2605.31558)."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import xarray as xr

import jaxattn
from jaxattn import report, tasks, theory
from jaxattn.randomness import seeded_key
from jaxattn.studies.claims import Study, learnt_at

SEEDS = 4
TRAINED_LENGTH = 17
# Extra tokens, and how many examples are evaluated with them.
EXAMPLES = {0: 1024, 30: 1024, 100: 1024, 300: 256, 1000 - TRAINED_LENGTH: 128}


def conduct(study: Study) -> None:
    runs = {name: study.train(name, {}, seeds=SEEDS) for name in ("number", "letter")}
    learning(study, runs)
    longer_inputs(study, runs)
    mechanisms(study)


def pure_at_the_end(run: jaxattn.Run, kind: str) -> float:
    """How many heads of this kind the median member ends with."""
    last = run.steps[-1]
    counts = [sum(h.kind == kind and h.end > last for h in t.pure_heads) for t in run.phases()]
    return float(np.median(counts))


def learning(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    for name, run in runs.items():
        worst = run.metrics.accuracy_by_hops.isel(step=-1).median("member", skipna=False).min()
        study.check(f"1. {name.capitalize()}: accuracy at its worst hop count", worst, ">=", 0.97)
    number, letter = runs.values()
    study.check("2. Number: pure positional heads", pure_at_the_end(number, "positional"), ">=", 1)
    study.check("2. Letter: pure symbolic heads", pure_at_the_end(letter, "symbolic"), ">=", 1)
    study.check("2. Letter: pure positional heads", pure_at_the_end(letter, "positional"), "<=", 0)
    lag = np.median(learnt_at(number.phases(), "hops", 4)) - np.median(
        learnt_at(number.phases(), "hops", 1)
    )
    study.check("3. Number: steps from learning 1 hop to learning 4", lag, ">", 0)

    figure, axes = report.panels(2, 3)
    for (name, run), row in zip(runs.items(), axes, strict=True):
        steps = {
            f"{hops} hops": np.median(learnt_at(run.phases(), "hops", hops)) for hops in range(1, 5)
        }
        study.report(f"6. {name.capitalize()}: the step at which each hop count is learnt", steps)
        metrics, timeline = run.metrics, run.phases()[0]
        report.plot_strata(metrics, timeline, "hops", row[0])
        row[0].set_title(name)
        for score, ax in zip(("positional", "symbolic"), row[1:], strict=True):
            report.plot_head_scores(metrics, timeline, score, ax)
            medians = metrics[score].isel(step=-1, head=0).median("member").values
            by_layer = {f"layer {layer}": value for layer, value in enumerate(medians)}
            study.report(f"6. {name.capitalize()}: final {score} score", by_layer)
    study.draw("hops-and-heads", figure)


def by_length(run: jaxattn.Run) -> xr.Dataset:
    results = [
        run.replay(
            ["accuracy", {"name": "discrepancy", "examples": 32}],
            [run.steps[-1]],
            overrides={"task.extra_tokens": extra, "evaluate.examples": examples},
        ).expand_dims(length=[TRAINED_LENGTH + extra])
        for extra, examples in EXAMPLES.items()
    ]
    return xr.concat(results, "length").isel(step=0, head=0)


def longer_inputs(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    results = {name: by_length(run) for name, run in runs.items()}
    accuracy = {name: got.accuracy.median("member", skipna=False) for name, got in results.items()}
    lead = (accuracy["letter"] - accuracy["number"]).sel(length=TRAINED_LENGTH + 100)
    study.check("4. With 100 extra tokens: letter - number accuracy", lead, ">=", 0.2)

    long = jax.jit(partial(tasks.Letter(extra_tokens=100).batch, size=1024))(seeded_key(study.seed))
    examples = runs["letter"].examples
    shortcut = examples.heuristics["unique_letter"] == examples.answer
    baseline = {f"{h} hops": shortcut[examples.strata["hops"] == h].mean() for h in range(1, 5)}
    baseline["100 extra tokens"] = np.mean(long.heuristics["unique_letter"] == long.answer)
    study.report("6. Letter: accuracy of picking a target with a unique letter", baseline)

    figure, axes = report.panels(1, 3)
    report.plot_curves({name: got.accuracy for name, got in results.items()}, "length", axes[0])
    for (name, got), ax in zip(results.items(), axes[1:], strict=True):
        weakest = got.discrepancy.min("layer").median("member")
        for what, values in [
            ("accuracy", accuracy[name]),
            ("weakest layer's discrepancy", weakest),
        ]:
            figures = {f"{n} tokens": value for n, value in values.to_series().items()}
            study.report(f"6. {name.capitalize()}: {what} by length", figures)
        layers = {f"layer {layer}": got.discrepancy.sel(layer=layer) for layer in got.layer.values}
        report.plot_curves(layers, "length", ax)
        ax.set(title=name, yscale="log")
    for ax in axes:
        ax.set_xscale("log")
    study.draw("length", figure)


def mechanisms(study: Study) -> None:
    lengths, (figure, axes) = range(2, 101), report.panels(1, 2)
    cases: list[tuple[type[tasks.Number | tasks.Letter], Callable, xr.Dataset]] = [
        (tasks.Number, theory.solve_number, theory.index_discrepancy(lengths)),
        (tasks.Letter, theory.solve_letter, theory.retrieval_discrepancy(lengths)),
    ]
    for (kind, solve, gaps), ax in zip(cases, axes, strict=True):
        name = kind.name.capitalize()
        solved = [
            share_solved(kind(extra_tokens=n - TRAINED_LENGTH), solve, study.seed)
            for n in (17, 100)
        ]
        study.check(
            f"5. {name} mechanism: chains solved at 17 and 100 tokens", min(solved), ">=", 1
        )
        ratio = (gaps / gaps.bound).max("length").drop_vars("bound")
        claim = f"5. {name} mechanism: discrepancy / bound up to 100 tokens"
        study.check(f"{claim}, worst input", ratio.worst, "<=", 1)
        study.report(
            f"{claim}, other inputs", {str(k): v for k, v in ratio.items() if k != "worst"}
        )

        report.plot_curves({str(k).replace("_", " "): v for k, v in gaps.items()}, "length", ax)
        ax.set(title=f"{kind.name} mechanism", yscale="log", ylabel="discrepancy")
    study.draw("discrepancy-bounds", figure)


def share_solved(task: jaxattn.Task, solve: Callable, seed: int) -> float:
    def right(examples: jaxattn.Example) -> jax.Array:
        return solve(task, examples.tokens) == examples.answer[:, 0]

    share = jax.jit(lambda key: task.batch(key, 2048).in_batches(right).mean())
    return float(share(seeded_key(seed)))
