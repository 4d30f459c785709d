"""The demo's circuit as it is assembled, and tests of the methods that find it."""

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
from jaxattn.studies.study import Study, at_the_end
from jaxattn.theory.induction import WIRING

SEEDS = 4
CHECKPOINTS = 100
DRAWS = 8
# It changes the names too, so that edges into queries and keys have an effect.
WHOLE_INPUT = "other_example"
APPEARED = 0.1  # An edge has appeared once its effect stays above this share of its final one.
PHASES = ("chance", "heuristic", "transition", "systematic")
LINE_1_RULE = ("copy", 0, 1)  # Line 1's constant is part 1 of position 0.
RECIPE = {"model.position.base": 100, "checkpoint.every": 10, "evaluate.probes": []}


def conduct(study: Study) -> None:
    run = study.train("binding", RECIPE, seeds=SEEDS)
    attribution(study.on(Finding.ATTRIBUTION), run)
    hand_built(study.on(Finding.ATTRIBUTION))
    by_phase(study, run)
    late_edges(study, run)
    unnamed_shortcut(study.on(Finding.UNNAMED_SHORTCUT), run)


def final_effects(run: jaxattn.Run, probe: probes.Edges) -> xr.DataArray:
    """Return the effects at the last step, over member and edge."""
    effects = at_the_end(run, probe).edge_effect
    return effects.stack(edge=["source", "target"]).dropna("edge", how="all")


def attribution(study: Study, run: jaxattn.Run) -> None:
    for counterfactual in ("root", WHOLE_INPUT):
        exact = final_effects(run, probes.Edges(counterfactual=counterfactual, method="exact"))
        estimate = final_effects(run, probes.Edges(counterfactual=counterfactual))
        order = np.random.default_rng(study.seed).permutation(exact.sizes["edge"])
        shuffled = estimate.copy(data=estimate.values[:, order])
        worst = xr.corr(estimate, exact, "edge").min(skipna=False)
        control = {"shuffled edges": xr.corr(shuffled, exact, "edge").max()}
        claim = f"5. Correlation with exact effects in the worst seed, for {counterfactual}"
        study.check(claim, worst, ">=", 0.9, control)


def hand_built(study: Study) -> None:
    task = jaxattn.tasks.Recall()
    examples = jax.jit(partial(task.batch, size=256))(seeded_key(study.seed))
    model = theory.induction_circuit(task)
    measure = jax.jit(lambda: probes.Edges()(model, task, examples))
    effects = jaxattn.as_dataset(measure()).edge_effect
    ranked = abs(effects).to_series().dropna().sort_values(ascending=False)
    strongest = set(ranked.index[: len(WIRING)])
    share = len(WIRING & strongest) / len(WIRING)
    claim = "5. Hand-built heads: share of the top edges that are the true ones"
    study.check(claim, share, ">=", 1, {"random edges": len(WIRING) / len(ranked)})


def by_phase(study: Study, run: jaxattn.Run) -> None:
    """Of a phase that recurs, the last span counts."""
    probe = probes.Circuit(counterfactual=WHOLE_INPUT)
    circuits: dict[str, list[xr.Dataset]] = {name: [] for name in PHASES}
    for timeline in run.phases():
        ends = {str(phase.name): phase.end - 1 for phase in timeline.phases}
        for name, step in ends.items():
            if name in circuits:
                circuits[name].append(run.replay(probe, [step], [timeline.member]).squeeze())
    circuits = {name: seeds for name, seeds in circuits.items() if seeds}

    def medians(seeds: list[xr.Dataset], keys: list[str]) -> dict[str, float]:
        return {key: np.median([circuit[key] for circuit in seeds]) for key in keys}

    figure, axes = report.panels(1, len(circuits))
    for (name, seeds), ax in zip(circuits.items(), np.ravel(axes), strict=True):
        study.report(
            f"6. The circuit at the end of the {name} phase",
            medians(
                seeds, ["circuit_size", "circuit_faithfulness", "circuit_accuracy", "edge_gap"]
            ),
            control=medians(seeds, ["random_faithfulness", "model_accuracy"]),
        )
        report.plot_circuit(seeds[0], ax=ax)
        ax.set_title(f"{name}, step {seeds[0].step.item()}")
    study.draw("circuits", figure)


def appearances(effects: xr.DataArray) -> xr.DataArray:
    """Return the step from which each edge keeps a share of its final effect."""
    steps = effects.step
    is_weak = effects / effects.isel(step=-1, drop=True) < APPEARED
    last_weak = steps.where(is_weak, -1).max("step")
    return steps.where(steps > last_weak).min("step")


def late_edges(study: Study, run: jaxattn.Run) -> None:
    """If the shortcut lies beneath the final mechanism, the edges that came later hide it."""
    last = run.steps[-1]
    stride = max(1, last // CHECKPOINTS)
    steps = [*run.steps[:-1:stride], last]
    edges = run.replay(probes.Edges(counterfactual=WHOLE_INPUT), steps)
    final = run.replay(probes.Circuit(counterfactual=WHOLE_INPUT), [last]).isel(step=0, drop=True)
    appeared = appearances(edges.edge_effect).transpose("member", ...)
    appeared = appeared.where(final.in_circuit == 1)

    without_late_edges(study, run, appeared, is_edge=final.edge_effect[0].notnull())

    first_seed = appeared[0].to_series().dropna().sort_values()
    by_edge = {f"{source} → {target}": step for (source, target), step in first_seed.items()}
    if by_edge:  # A model that has learnt nothing has no circuit.
        study.report("6. First seed: the step at which each final edge appears", by_edge)
    figure, axes = report.panels(2, 1)
    report.plot_behaviour(run.metrics, run.phases()[0], axes[0])
    report.plot_edges(edges, run.phases()[0], ax=axes[1])
    study.draw("edges", figure)


def without_late_edges(
    study: Study, run: jaxattn.Run, appeared: xr.DataArray, is_edge: xr.DataArray
) -> None:
    """Ablate the edges that appeared after the heuristic phase, beside as many random ones."""
    task = run.member_task(0)
    examples = run.examples.as_batch()[:1024]

    @jax.jit
    def measure(model: jaxattn.Model, ablated: jax.Array) -> dict:
        cut = without_edges(Graph.of(model, "edges"), ablated, examples)
        return probes.Accuracy()(cut, task, examples)

    def answers(member: int, ablated: np.ndarray) -> xr.Dataset:
        return jaxattn.as_dataset(measure(run.model(run.steps[-1], member), ablated))

    def follows(results: xr.Dataset, heuristic: str) -> xr.DataArray:
        return results.heuristic_agreement.sel(heuristic=heuristic)

    draws = np.random.default_rng(study.seed)
    late_counts = {}
    follows_by_seed = {}
    arms: dict[str, list[xr.Dataset]] = {"late": [], "random": [], "none": []}
    for member, timeline in enumerate(run.phases()):
        is_late = appeared[member].values >= (timeline.heuristic_end or np.inf)
        random_sets = np.zeros((DRAWS, *is_late.shape), bool)
        random_sets[:, is_edge] = [draws.permutation(is_late[is_edge]) for _ in range(DRAWS)]
        without_late = answers(member, is_late)
        without_random = [answers(member, ablated) for ablated in random_sets]
        arms["late"].append(without_late)
        arms["random"].append(xr.concat(without_random, "draw").mean("draw"))
        arms["none"].append(answers(member, np.zeros_like(is_late)))
        seed = f"seed {timeline.settings['seed']}"
        late_counts[seed] = is_late.sum()
        follows_by_seed[seed] = follows(without_late, "line_1")

    medians = {arm: xr.concat(seeds, "member").median("member") for arm, seeds in arms.items()}
    control = {
        "line 2's": follows(medians["late"], "line_2"),
        "as many random edges": follows(medians["random"], "line_1"),
        "no ablation": follows(medians["none"], "line_1"),
    }
    claim = "6. Without the edges that came late: share of line 1's wrong answers that are given"
    study.check(claim, follows(medians["late"], "line_1"), ">=", 0.5, control, role="context")
    study.report(f"{claim}, by seed", follows_by_seed)
    study.report("6. Edges of the final circuit that came after the heuristic phase", late_counts)
    claim = "6. Accuracy where no shortcut works, by the edges that are ablated"
    study.report(claim, {arm: results.hard_accuracy for arm, results in medians.items()})


def unnamed_shortcut(study: Study, run: jaxattn.Run) -> None:
    """The search never reads the task's heuristics."""
    shortcuts = run.shortcuts()

    def rules_at(member: int, step: int) -> list[tuple]:
        return [
            (shortcut.rule, shortcut.position, shortcut.part)
            for shortcut in shortcuts
            if shortcut.member == member and shortcut.start <= step < shortcut.end
        ]

    during: list[list[tuple]] = []
    after = []
    for timeline in run.phases():
        phases = [phase for phase in timeline.phases if phase.heuristic == "line_1"]
        if phases:
            middle = (phases[0].start + phases[0].end) // 2
            during.append(rules_at(timeline.member, middle))
        else:
            during.append([])
        after.append(rules_at(timeline.member, run.steps[-1]))

    claim = "7. Share of seeds in which the search finds"
    study.check(
        f"{claim} line 1's constant, in the heuristic phase",
        np.mean([LINE_1_RULE in rules for rules in during]),
        ">=",
        1,
        control={"at the end": np.mean([LINE_1_RULE in rules for rules in after])},
    )
    study.check(
        f"{claim} any rule at the end",
        np.mean([bool(rules) for rules in after]),
        "<=",
        0,
        control={"in the heuristic phase": np.mean([bool(rules) for rules in during])},
    )
