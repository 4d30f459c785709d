"""The three phases of variable binding on their paper's own tokens: one for each character."""

import numpy as np

from jaxattn import report
from jaxattn.studies.binding import line_1_by_depth, share_in_three_phases
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Figures, Study, median


def conduct(study: Study) -> None:
    study = study.on(Finding.THREE_PHASES)
    run = study.train("binding-characters", {}, seeds=3)
    timelines = run.phases()
    metrics = run.metrics
    tenth = run.steps[-1] // 10

    worst = metrics.hard_accuracy_by_depth.min("depth")
    early = worst.sel(step=tenth, method="nearest")
    claim = "1. Characters, no convolution: share of seeds that go through the three phases"
    control: Figures = {"systematic after a tenth of the steps": (early >= 0.9).mean()}
    study.check(claim, share_in_three_phases(timelines), ">", 0.5, control)

    heuristic_ends = {}
    transitions = {}
    for timeline in timelines:
        seed = f"seed {timeline.settings['seed']}"
        heuristic_ends[seed] = timeline.heuristic_end or np.inf
        transitions[seed] = timeline.transition_step or np.inf
    ends = np.array(list(heuristic_ends.values()))
    claim = "1. Characters, no convolution: share of seeds that take the shortcut and drop it again"
    control = {"within a tenth of the steps": np.mean(ends < tenth)}
    study.check(claim, np.isfinite(ends).mean(), ">", 0.5, control)

    final = median(metrics.isel(step=-1))
    study.report("2. Final accuracy", final.accuracy_by_depth, line_1_by_depth(run.examples))
    claim = "2. Final accuracy where no shortcut works"
    study.report(claim, final.hard_accuracy_by_depth, {"guessing": run.examples.chance})
    study.report("3. The step at which the heuristic phase ends", heuristic_ends)
    study.report("3. The step at which the systematic phase begins", transitions)
    study.draw("phases", report.plot_overview(metrics, timelines))
