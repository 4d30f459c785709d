"""Markov chains in context: the stages through which a model goes, after Edelman et al."""

from collections.abc import Sequence

import numpy as np

from jaxattn import Timeline, report
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study, median

SEEDS = 6
STAGES = ["chance", "unigram", "systematic"]


def conduct(study: Study) -> None:
    changes = {"evaluate.probes": [], "checkpoint.every": 10}
    run = study.train("markov", changes, seeds=SEEDS)
    shallow = study.train("markov", changes | {"model.layers": 1}, seeds=SEEDS, label="one-layer")
    timelines = run.phases()
    controls = shallow.phases()
    study = study.on(Finding.MARKOV_STAGES)

    claim = "1. Share of seeds that go from uniform, through unigram, to bigram"
    control = {"one layer": share_in_stages(controls)}
    study.check(claim, share_in_stages(timelines), ">=", 5 / 6, control)

    last = median(run.metrics.isel(step=-1))
    last_control = median(shallow.metrics.isel(step=-1))
    weights = last.strategy_weight
    control_weights = last_control.strategy_weight
    claim = "2. The weight of bigram at the end"
    control = {"one layer": control_weights.sel(strategy="bigram").item()}
    study.check(claim, weights.sel(strategy="bigram"), ">", 0.5, control)
    study.report(
        "2. Each strategy's weight at the end, beside one layer's", weights, control_weights
    )

    claim = "3. Nats that the mixture leaves unexplained at the end"
    control = {"uniform alone": last.strategy_kl.sel(strategy="uniform").item()}
    study.check(claim, last.strategy_residual, "<=", 0.05, control, role="premise")
    losses = {"two layers": last.loss, "one layer": last_control.loss}
    study.report("4. Loss at the end, beside each strategy's own", losses, last.baseline_loss)
    starts = {stage: median_start(timelines, stage) for stage in STAGES[1:]}
    control_starts = {stage: median_start(controls, stage) for stage in STAGES[1:]}
    study.report("5. Step at which a stage begins, beside one layer's", starts, control_starts)

    figure, axes = report.panels(1, 2)
    report.plot_strategies(run.metrics, timelines[0], axes[0])
    report.plot_strategies(shallow.metrics, controls[0], axes[1])
    axes[0].set_title("two layers")
    axes[0].get_legend().remove()
    axes[1].set_title("one layer")
    study.draw("strategies", figure)


def stages_of(timeline: Timeline) -> dict[str, int]:
    """Return the step at which each named phase first begins, in their order."""
    starts: dict[str, int] = {}
    for phase in timeline.phases:
        if phase.name != "transition":
            starts.setdefault(phase.heuristic or phase.name, phase.start)
    return starts


def share_in_stages(timelines: Sequence[Timeline]) -> float:
    in_order = [
        list(stages_of(timeline)) == STAGES and timeline.outcome == "systematic"
        for timeline in timelines
    ]
    return float(np.mean(in_order))


def median_start(timelines: Sequence[Timeline], stage: str) -> float:
    return float(np.median([stages_of(timeline).get(stage, np.inf) for timeline in timelines]))
