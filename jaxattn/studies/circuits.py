"""The part of the study `steering` that follows the demo's circuit as it is assembled."""

from functools import partial

import jax
import numpy as np
import xarray as xr

import jaxattn
from jaxattn import probes, report, theory
from jaxattn.probes.circuits.ablation import without_edges
from jaxattn.probes.circuits.graph import Graph
from jaxattn.runtime.randomness import seeded_key
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study
from jaxattn.theory.induction import WIRING

SEEDS = 4
CHECKPOINTS = 100
DRAWS = 8
# It changes the names too, so that edges into queries and keys have an effect.
WHOLE_INPUT = "other_example"
APPEARED = 0.1  # An edge has appeared once its effect stays above this share of its final one.
RECIPE = {"model.position.base": 100, "checkpoint.every": 10, "evaluate.probes": []}


def conduct(study: Study) -> None:
    run = study.train("binding", RECIPE, seeds=SEEDS)
    attribution(study.on(Finding.ATTRIBUTION), run)
    hand_built(study.on(Finding.ATTRIBUTION))
    by_phase(study.on(Finding.PERSISTENCE), run)
    persistence(study.on(Finding.PERSISTENCE), run)
    unnamed_shortcut(study.on(Finding.UNNAMED_SHORTCUT), run)


def attribution(study: Study, run: jaxattn.Run) -> None:
    for counterfactual in ("root", WHOLE_INPUT):
        exact, estimate = (
            run.replay(probes.Edges(counterfactual=counterfactual, **how), [run.steps[-1]])
            .edge_effect.isel(step=0)
            .stack(edge=["source", "target"])
            .dropna("edge", how="all")
            for how in ({"method": "exact"}, {})
        )
        order = np.random.default_rng(study.seed).permutation(exact.sizes["edge"])
        shuffled = estimate.copy(data=estimate.values[:, order])
        found, control = (xr.corr(x, exact, "edge") for x in (estimate, shuffled))
        claim = f"5. Correlation with exact effects in the worst seed, for {counterfactual}"
        study.check(claim, found.min(skipna=False), ">=", 0.9, {"shuffled edges": control.max()})


def hand_built(study: Study) -> None:
    task = jaxattn.tasks.Recall()
    examples = jax.jit(partial(task.batch, size=256))(seeded_key(study.seed))
    model = theory.induction_circuit(task)
    effects = jaxattn.as_dataset(jax.jit(lambda: probes.Edges()(model, task, examples))())
    ranked = abs(effects.edge_effect).to_series().dropna().sort_values(ascending=False)
    share = len(WIRING & set(ranked.index[: len(WIRING)])) / len(WIRING)
    claim = "5. Hand-built heads: share of the top edges that are the true ones"
    study.check(claim, share, ">=", 1, {"random edges": len(WIRING) / len(ranked)})


def by_phase(study: Study, run: jaxattn.Run) -> None:
    """Of a phase that recurs, the last span counts."""
    names: tuple[str, ...] = "chance", "heuristic", "transition", "systematic"
    probe = probes.Circuit(counterfactual=WHOLE_INPUT)
    circuits: dict[str, list[xr.Dataset]] = {name: [] for name in names}
    for timeline in run.phases():
        for name, step in {str(one.name): one.end - 1 for one in timeline.phases}.items():
            circuits[name].append(run.replay(probe, [step], [timeline.member]).squeeze())
    circuits = {name: found for name, found in circuits.items() if found}
    for name, found in circuits.items():
        figures = "circuit_size", "circuit_faithfulness", "circuit_accuracy", "edge_gap"
        measured, control = (
            {key: np.median([one[key] for one in found]) for key in keys}
            for keys in (figures, ("random_faithfulness", "model_accuracy"))
        )
        study.report(f"6. The circuit at the end of the {name} phase", measured, control)
    figure, axes = report.panels(1, len(circuits))
    for (name, (first, *_)), ax in zip(circuits.items(), np.ravel(axes), strict=True):
        report.plot_circuit(first, ax=ax)
        ax.set_title(f"{name}, step {first.step.item()}")
    study.draw("circuits", figure)


def appearances(effects: xr.DataArray) -> xr.DataArray:
    """The step from which each edge keeps a share of its final effect."""
    is_weak = effects / effects.isel(step=-1, drop=True) < APPEARED
    return effects.step.where(effects.step > effects.step.where(is_weak, -1).max("step")).min(
        "step"
    )


def persistence(study: Study, run: jaxattn.Run) -> None:
    """If the shortcut lies beneath the final mechanism, the edges that came later hide it."""
    last = run.steps[-1]
    task = run.member_task(0)
    examples = run.examples.as_batch()[:1024]
    steps = [*run.steps[: -1 : max(1, last // CHECKPOINTS)], last]
    edges = run.replay(probes.Edges(counterfactual=WHOLE_INPUT), steps)
    final = run.replay(probes.Circuit(counterfactual=WHOLE_INPUT), [last]).isel(step=0, drop=True)
    since = appearances(edges.edge_effect).transpose("member", ...).where(final.in_circuit == 1)
    hard = run.metrics.hard_accuracy.median("member", skipna=False)
    claim = "6. Accuracy where no shortcut works, at the end"
    start = {"untrained": hard[0]}
    study.check(claim, hard[-1], ">=", 0.9, start, role="premise")

    @jax.jit
    def without(model: jaxattn.Model, ablated: jax.Array) -> dict:
        cut = without_edges(Graph.of(model, "edges"), ablated, examples)
        return probes.Accuracy()(cut, task, examples)

    def answers(member: int, ablated: np.ndarray) -> xr.Dataset:
        return jaxattn.as_dataset(without(run.model(last, member), ablated))

    draws = np.random.default_rng(study.seed)
    sizes = {}
    found: dict[str, list[xr.Dataset]] = {"late": [], "random": [], "none": []}
    for member, timeline in enumerate(run.phases()):
        late = since[member].values >= (timeline.heuristic_end or np.inf)
        is_edge = final.edge_effect[0].notnull()
        sizes[f"seed {timeline.settings['seed']}"] = late.sum()
        chosen = np.zeros((DRAWS, *late.shape), bool)
        chosen[:, is_edge] = [draws.permutation(late[is_edge]) for _ in range(DRAWS)]
        found["late"].append(answers(member, late))
        found["none"].append(answers(member, np.zeros_like(late)))
        found["random"].append(xr.concat([answers(member, x) for x in chosen], "draw").mean("draw"))
    left = {name: xr.concat(own, "member").median("member") for name, own in found.items()}
    follows = {name: own.heuristic_agreement.sel(heuristic="line_1") for name, own in left.items()}
    control = {
        "line 2's": left["late"].heuristic_agreement.sel(heuristic="line_2"),
        "as many random edges": follows["random"],
        "no ablation": follows["none"],
    }
    claim = "6. Without the edges that came late: share of line 1's wrong answers that are given"
    study.check(claim, follows["late"], ">=", 0.5, control, expected=False)
    each = (one.heuristic_agreement.sel(heuristic="line_1") for one in found["late"])
    study.report(f"{claim}, by seed", dict(zip(sizes, each, strict=True)))
    study.report("6. Edges of the final circuit that came after the heuristic phase", sizes)
    claim = "6. Accuracy where no shortcut works, by the edges that are ablated"
    study.report(claim, {name: own.hard_accuracy for name, own in left.items()})
    first = since[0].to_series().dropna().sort_values()
    named = {f"{source} → {target}": step for (source, target), step in first.items()}
    if named:  # A model that has learnt nothing has no circuit.
        study.report("6. First seed: the step at which each final edge appears", named)
    figure, axes = report.panels(2, 1)
    report.plot_behaviour(run.metrics, run.phases()[0], axes[0])
    report.plot_edges(edges, run.phases()[0], ax=axes[1])
    study.draw("edges", figure)


def unnamed_shortcut(study: Study, run: jaxattn.Run) -> None:
    """The search never reads the task's heuristics. Line 1's constant is part 1 of position 0."""
    found = run.shortcuts()
    during = []
    after = []

    def rules_at(member: int, step: int) -> list[tuple]:
        own = [one for one in found if one.member == member and one.start <= step < one.end]
        return [(one.rule, one.position, one.part) for one in own]

    for timeline in run.phases():
        middles = [(x.start + x.end) // 2 for x in timeline.phases if x.heuristic == "line_1"]
        during.append(rules_at(timeline.member, middles[0]) if middles else [])
        after.append(rules_at(timeline.member, run.steps[-1]))
    named, lingering = (np.mean([("copy", 0, 1) in own for own in x]) for x in (during, after))
    claim = "7. Share of seeds in which the search finds"
    control = {"at the end": lingering}
    study.check(f"{claim} line 1's constant, in the heuristic phase", named, ">=", 1, control)
    late, early = (np.mean(list(map(bool, rules))) for rules in (after, during))
    study.check(f"{claim} any rule at the end", late, "<=", 0, {"in the heuristic phase": early})
