"""Whether a curriculum of short programs takes character tokens off their plateau."""

import numpy as np

from jaxattn import report
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study, median


def conduct(study: Study) -> None:
    study = study.on(Finding.CURRICULUM)
    runs = {
        "curriculum": study.train("binding-curriculum", {}, seeds=3),
        "no curriculum": study.train(
            "binding-curriculum", {"train.curriculum": []}, seeds=3, label="binding-unstaged"
        ),
    }
    shares = {}
    accuracies = {}
    figure, axes = report.panels(1, 2)
    for (name, run), ax in zip(runs.items(), axes, strict=True):
        shares[name] = np.mean([timeline.outcome == "systematic" for timeline in run.phases()])
        accuracies[name] = median(run.metrics.hard_accuracy_by_depth.isel(step=-1))
        report.plot_strata(run.metrics, run.phases()[0], "depth", ax)
        ax.set(title=name, xscale="linear", xlim=(0, run.steps[-1]))
        ax.legend(loc="lower right", fontsize="xx-small", frameon=False)
    claim = "1. Character tokens, no convolution: share of seeds that end systematic"
    study.check(claim, shares["curriculum"], ">", 0.5, {"no curriculum": shares["no curriculum"]})
    claim = "1. Final accuracy where no shortcut works, with the curriculum and without"
    study.report(claim, accuracies["curriculum"], accuracies["no curriculum"])
    medians = {name: run.transitions()["median"].item() for name, run in runs.items()}
    study.report("1. Median transition step (inf is not by the end)", medians)
    study.draw("curriculum", figure)
