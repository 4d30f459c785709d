"""The three phases of variable binding on their paper's own tokens: one for each character."""

import numpy as np

from jaxattn import report
from jaxattn.studies.binding import line_1_by_depth, median, share_in_three_phases
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study


def conduct(study: Study) -> None:
    study = study.on(Finding.THREE_PHASES)
    run = study.train("binding-characters", {}, seeds=3)
    timelines = run.phases()
    metrics = run.metrics
    early = metrics.hard_accuracy_by_depth.min("depth").sel(
        step=run.steps[-1] // 10, method="nearest"
    )
    study.check(
        "1. Characters, no convolution: share of seeds that go through the three phases",
        share_in_three_phases(timelines),
        *(">", 0.5, {"systematic after a tenth of the steps": (early >= 0.9).mean()}),
    )
    ends = np.array([timeline.heuristic_end or np.inf for timeline in timelines])
    claim = "1. Characters, no convolution: share of seeds that take the shortcut and drop it again"
    control = {"within a tenth of the steps": np.mean(ends < run.steps[-1] // 10)}
    study.check(claim, np.isfinite(ends).mean(), ">", 0.5, control)
    final = median(metrics.isel(step=-1))
    study.report("2. Final accuracy", final.accuracy_by_depth, line_1_by_depth(run.examples))
    claim = "2. Final accuracy where no shortcut works"
    guess = {"guessing": run.examples.chance}
    study.report(claim, final.hard_accuracy_by_depth, guess)
    for claim, field in [
        ("heuristic phase ends", "heuristic_end"),
        ("systematic phase begins", "transition_step"),
    ]:
        steps = {f"seed {t.settings['seed']}": getattr(t, field) or np.inf for t in timelines}
        study.report(f"3. The step at which the {claim}", steps)
    study.draw("phases", report.plot_overview(metrics, timelines))
