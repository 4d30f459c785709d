"""How transformers learn variable binding. After Wu, Geiger and Millière (2505.20896)."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import jax
import numpy as np
import xarray as xr

import jaxattn
from jaxattn import probes, report, tasks
from jaxattn.runtime.randomness import seeded_key
from jaxattn.studies import binding_mechanism as mechanism
from jaxattn.studies.binding_persistence import persistence
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study, at_the_end, median

SEEDS = 4
BASE = "model.position.base"
PHASES = ["chance", "heuristic", "systematic"]
FRESH_PROGRAMS = 65_536
SPARSE = {"checkpoint.every": 10}
LARGER = {"train.group_size": 1}  # At width 64, a wider vmap outgrows a core's cache.
# Under the demo's AdamW, many programs of depth 2 are solved from the query's end of the chain.
MUON = {
    BASE: 100,
    "train.optimizer": "muon",
    "train.learning_rate": 2.5e-2,
    "model.key_gain": 0,
    "evaluate.probes": [],
    "evaluate.growth": 0.25,
}
WITHHELD = {BASE: 100, "task.pairs": "seen", "evaluate.probes": [], "evaluate.growth": 0.25}


def conduct(study: Study) -> None:
    run = study.train("binding", SPARSE | {f"sweep.{BASE}": [100, 1]}, seeds=SEEDS)
    members = [member for member, swept in enumerate(run.members) if swept[BASE] == 100]
    on_phases = study.on(Finding.THREE_PHASES)
    on_chain = study.on(Finding.CHAIN)
    phases(on_phases, run, members)
    at_the_transition(on_phases, run, members)
    muon = study.train("binding", SPARSE | MUON, seeds=6, label="binding-muon")
    mechanism.along_the_chain(on_chain, muon, members=None, is_demo=False)
    mechanism.along_the_chain(on_chain, run, members, is_demo=True)
    mechanism.subspaces(study.on(Finding.SUBSPACES), run, members)
    persistence(study.on(Finding.PERSISTENCE), run, members)
    mechanism.patches_by_phase(on_chain, run, members[0])
    mechanism.heads_through_training(on_chain, run, members[0])
    mechanism.state(on_chain, run, members)
    generalisation(on_phases, run, members)
    characters(on_phases)
    larger_programs(on_phases)


def share_in_three_phases(timelines: Sequence[jaxattn.Timeline]) -> float:
    """Return the share of members that go from chance, through a shortcut, to the rule."""
    are_in_order = []
    for timeline in timelines:
        names = [phase.name for phase in timeline.phases if phase.name != "transition"]
        without_repeats = [name for name, _ in groupby(names)]
        are_in_order.append(without_repeats == PHASES)
    return float(np.mean(are_in_order))


def line_1_by_depth(examples: Any) -> dict[str, float]:
    """Return the accuracy of answering with the constant on line 1."""
    is_right = examples.heuristics["line_1"] == examples.answer
    depths = examples.strata["depth"]
    return {
        f"line 1, depth {depth}": is_right[depths == depth].mean() for depth in np.unique(depths)
    }


def phases(study: Study, run: jaxattn.Run, members: list[int]) -> None:
    timelines = run.phases()
    at_base_100 = [timeline for timeline in timelines if timeline.member in members]
    at_base_1 = [timeline for timeline in timelines if timeline.member not in members]
    study.check(
        "1. Base 100: share of seeds that go through the three phases",
        share_in_three_phases(at_base_100),
        ">",
        0.5,
        control={"base 1": share_in_three_phases(at_base_1)},
        condition="with a whole line as one token",
    )
    steps = run.transitions()["median"].swap_dims(condition=BASE)
    delay = steps.sel({BASE: 1}) - steps.sel({BASE: 100})
    spread = np.ptp([timeline.transition_step or np.nan for timeline in at_base_100])
    claim = "2. Transition step at base 1 - at base 100 (inf is never)"
    study.check(claim, delay, ">", 0, {"the range of seeds at base 100": spread}, role="context")
    study.report("2. Median transition step", steps)
    study.draw("phases", report.plot_overview(run.metrics, timelines))


def at_the_transition(study: Study, run: jaxattn.Run, members: list[int]) -> None:
    """The step was chosen on the evaluation set, so fresh programs are the fair test of it."""
    fresh = {"evaluate.examples": FRESH_PROGRAMS, "evaluate.seed": 1}

    def worst_depth(timelines: Sequence[jaxattn.Timeline]) -> float:
        accuracies = []
        for member in members:
            step = timelines[member].transition_step or 0
            results = run.replay("accuracy", [step], [member], overrides=fresh)
            accuracies.append(results.hard_accuracy_by_depth.min())
        return np.median(accuracies)

    timelines = run.phases()
    by_depth = worst_depth(timelines)
    pooled = worst_depth(run.phases(by=None))
    claim = "1. At the transition step, accuracy on fresh hard programs of the worst depth"
    study.report(claim, {"by depth": by_depth}, {"pooled": pooled})

    fewest_examples = min(timelines[0].hard_examples_by_level.values())
    standard_error = np.sqrt(0.9 * 0.1 / fewest_examples)
    claim = "1. Its distance from 0.9, in standard errors of the evaluation set"
    control = {"under the pooled rule": abs(pooled - 0.9) / standard_error}
    study.check(claim, abs(by_depth - 0.9) / standard_error, "<=", 2, control, role="context")


def larger_programs(study: Study) -> None:
    run = study.train("binding-deep", LARGER, seeds=3)
    medians = median(run.metrics)
    final = medians.isel(step=-1)
    worst = final.accuracy_by_depth.min(skipna=False)
    claim = "3. 16 lines, 26 variables: accuracy"
    study.check(f"{claim} at the worst depth", worst, ">=", 0.99, line_1_by_depth(run.examples))
    study.report(f"{claim} where no shortcut works", final.hard_accuracy_by_depth)

    figure, axes = report.panels(1, 3)
    report.plot_behaviour(run.metrics, run.phases()[0], axes[0])
    axes[0].legend(loc="upper left", fontsize="xx-small", frameon=False)
    for stratum, ax in zip(("depth", "answer_line"), axes[1:], strict=True):
        accuracy = medians[f"hard_accuracy_by_{stratum}"].transpose(stratum, ...)
        report.plot_map(accuracy, (0, 1), ax)
    study.draw("deep", figure)


def characters(study: Study) -> None:
    """`binding-characters` is the same without the convolution, which takes far longer."""
    run = study.train("binding-char", LARGER, seeds=SEEDS)
    reached = np.mean([timeline.outcome == "systematic" for timeline in run.phases()])
    worst = run.metrics.hard_accuracy_by_depth.min("depth")
    study.check(
        "4. Character tokens: share of seeds that end systematic",
        reached,
        ">",
        0.5,
        control={"untrained": (worst.isel(step=0) >= 0.9).mean()},
        condition="with characters as tokens, if a convolution joins them",
    )
    final = median(run.metrics).hard_accuracy_by_depth.isel(step=-1)
    study.report("4. Character tokens: accuracy where no shortcut works", final)
    study.draw("characters", report.plot_overview(run.metrics, run.phases()))


def accuracy_under(run: jaxattn.Run, members: list[int] | None, **task: int | str) -> xr.Dataset:
    """Return the median member's final accuracies under other settings of the task."""
    return median(at_the_end(run, probes.Accuracy(), members, overrides={"task": task}))


def generalisation(study: Study, run: jaxattn.Run, members: list[int]) -> None:
    guess = {"guessing": run.examples.chance}
    by_length = {
        f"{lines} lines": accuracy_under(run, members, lines=lines).hard_accuracy
        for lines in (8, 12, 16)
    }
    study.report("7. Trained on 8 lines: accuracy where no shortcut works", by_length, guess)

    deeper = accuracy_under(run, members, depth=5)
    draw_programs = jax.jit(partial(tasks.Binding(depth=5).batch, size=4096))
    programs = jax.device_get(draw_programs(seeded_key(study.seed)))
    claim = "7. Trained to depth 3: accuracy"
    study.report(claim, deeper.accuracy_by_depth, line_1_by_depth(programs))
    study.report(f"{claim} where no shortcut works", deeper.hard_accuracy_by_depth, guess)

    withheld = study.train("binding", SPARSE | WITHHELD, seeds=SEEDS, label="binding-withheld")
    by_pairs = {
        pairs: accuracy_under(withheld, members=None, pairs=pairs).hard_accuracy
        for pairs in ("seen", "unseen")
    }
    study.report("7. Variable-digit pairs: accuracy where no shortcut works", by_pairs, guess)
