"""How transformers learn variable binding. After Wu, Geiger and Millière (2505.20896)."""

import numpy as np
import xarray as xr

import jaxattn
from jaxattn import probes, report, tasks
from jaxattn.studies.claims import Study

SEEDS = 4
BASE = "model.position.base"
PHASES = ["chance", "heuristic", "systematic"]
# Programs that no shortcut solves, and whose value has somewhere to travel.
LONG_WAY = ("depth>=2", "answer_line>2")
EARLY_STEPS = 1500  # How far the heads are followed through training.
SPARSE = {"checkpoint.every": 10}
LARGER = {"train.group_size": 1}  # At width 64, a wider vmap outgrows a core's cache.
# Under the demo's AdamW, many programs of depth 2 are solved from the query's end of the chain.
MUON = {BASE: 100, "train.optimizer": "muon", "train.learning_rate": 2.5e-2, "model.key_gain": 0}
MUON |= {"evaluate.probes": [], "evaluate.growth": 0.25}


def conduct(study: Study) -> None:
    run = study.train("binding", SPARSE | {f"sweep.{BASE}": [100, 1]}, seeds=SEEDS)
    members = [member for member, swept in enumerate(run.members) if swept[BASE] == 100]
    phases(study, run, members)
    along_the_chain(study, run, members)
    subspaces(study, run, members)
    through_training(study, run, members[0])
    state(study, run, members)
    generalisation(study, run, members)
    characters(study)
    larger_programs(study)


def at_the_end(
    run: jaxattn.Run, probe: jaxattn.Probe, members: list[int] | None, under: dict | None = None
) -> xr.Dataset:
    return run.replay(probe, [run.steps[-1]], members, overrides=under).isel(step=0)


def median(results: xr.Dataset) -> xr.Dataset:
    return results.median("member", skipna=False)


def phases(study: Study, run: jaxattn.Run, members: list[int]) -> None:
    timelines = run.phases()
    orders = [[p.name for p in timelines[m].phases if p.name != "transition"] for m in members]
    in_order = np.mean([order == PHASES for order in orders])
    study.check("1. Base 100: share of seeds that go through the three phases", in_order, ">", 0.5)
    steps = run.transitions()["median"].swap_dims(condition=BASE)
    delay = steps.sel({BASE: 1}) - steps.sel({BASE: 100})
    study.check("2. Transition step at base 1 - at base 100 (inf is never)", delay, ">", 0)
    study.report("2. Median transition step", steps)
    study.draw("phases", report.plot_overview(run.metrics, timelines))


def larger_programs(study: Study) -> None:
    run = study.train("binding-deep", LARGER, seeds=3)
    final = median(run.metrics.isel(step=-1))
    worst = final.accuracy_by_depth.min(skipna=False)
    study.check("3. 16 lines, 26 variables: accuracy at the worst depth", worst, ">=", 0.99)
    figure, axes = report.panels(1, 3)
    report.plot_behaviour(run.metrics, run.phases()[0], axes[0])
    axes[0].legend(loc="upper left", fontsize="xx-small", frameon=False)
    for stratum, ax in zip(("depth", "answer_line"), axes[1:], strict=True):
        accuracy = median(run.metrics)[f"accuracy_by_{stratum}"].transpose(stratum, ...)
        report.plot_map(accuracy, (0, 1), ax)
    study.draw("deep", figure)


def characters(study: Study) -> None:
    runs = {
        "with": study.train("binding-char", LARGER, seeds=SEEDS),
        "without": study.train(
            "binding-char", LARGER | {"model.convolution": 0}, seeds=2, label="binding-char-plain"
        ),
    }
    reached = np.mean([timeline.outcome == "systematic" for timeline in runs["with"].phases()])
    study.check("4. Character tokens: share of seeds that end systematic", reached, ">", 0.5)
    curves = {f"{name} the convolution": run.metrics.hard_accuracy for name, run in runs.items()}
    finals = {name: curve.isel(step=-1).median(skipna=False) for name, curve in curves.items()}
    study.report("4. Character tokens: accuracy where no shortcut works", finals)
    study.draw("characters", report.plot_curves(curves, "step"))


def along_the_chain(study: Study, demo: jaxattn.Run, members: list[int]) -> None:
    def moved(run: jaxattn.Run, chosen: list[int] | None, counterfactual: str) -> xr.DataArray:
        probe = probes.Patch(
            site="layer_0.output",
            by="role",
            where=LONG_WAY,
            counterfactual=counterfactual,
            examples=512,
        )
        return median(at_the_end(run, probe, chosen)).patch_moved.sel(layer=0)

    run = study.train("binding", SPARSE | MUON, seeds=6, label="binding-muon")
    shares, claim = moved(run, None, "root"), "5. Answers moved by a patch after the first layer"
    study.check(f"{claim}, at the chain's second line", shares.sel(role="depth_2"), ">=", 0.7)
    for role in ("root", "query", "off_chain"):
        study.check(f"{claim}, at {role}", shares.sel(role=role), "<=", 0.1)
    study.report(f"{claim}, when a distractor's constant changes", moved(run, None, "distractor"))
    study.report(f"{claim}, under the demo's recipe", moved(demo, members, "root"))


def subspaces(study: Study, run: jaxattn.Run, members: list[int]) -> None:
    task = tasks.Binding()
    found = {
        "constants": probes.Subspace(concept="answer", rank=9),
        "names": probes.Subspace(concept="name", rank=task.variables - 1, counterfactual="query"),
    }
    constants, names = (at_the_end(run, probe, members) for probe in found.values())
    last = median(constants.isel(layer=-1))
    ratio = last.subspace_moved / last.random_moved
    study.check("6. Answers moved within the constants' subspace / a random one", ratio, ">=", 3)

    figure, axes = report.panels(2, 3)
    for name, results, row in zip(found, (constants, names), axes, strict=True):
        shares = results[["subspace_moved", "random_moved", "whole_moved"]]
        study.report(f"6. Answers moved by swaps of {name}", median(shares).to_dataarray("swap"))
        layer = int(median(results).subspace_moved.idxmax())
        report.plot_subspace(results.isel(member=0, layer=layer), task.vocabulary, row[0])
        row[0].set_title(f"{name}, at the query after layer {layer}")
        report.plot_curves(
            {str(k).removesuffix("_moved"): v for k, v in shares.items()}, "layer", row[1]
        )
        report.plot_curves({name: results.subspace_accuracy}, "layer", row[2])
        row[1].set(ylabel="answers moved", ylim=(0, 1.02))
        row[2].set(ylabel="the classifier's accuracy", ylim=(0, 1.02))
    study.draw("subspaces", figure)

    cosines = xr.dot(
        constants.subspace_basis, names.subspace_basis.rename(direction="other"), dim="feature"
    )
    shared = (cosines**2).sum("other").mean("direction").median("member", skipna=False)
    study.report("6. Share of the constants' subspace inside the names' (random: 11/32)", shared)


def through_training(study: Study, run: jaxattn.Run, member: int) -> None:
    ends = {phase.name: phase.end - 1 for phase in run.phases()[member].phases}
    maps = {
        "role": probes.Patch(site="output", by="role", where=LONG_WAY),
        "head": probes.Patch(site="head_output", by="head", where=LONG_WAY),
    }
    figure, axes = report.panels(2, len(ends))
    for (by, probe), row in zip(maps.items(), axes.reshape(2, -1), strict=True):
        effects = run.replay(probe, ends.values(), [member]).patch_effect.isel(member=0)
        for (phase, step), ax in zip(ends.items(), row, strict=True):
            reach = float(abs(effects).max())
            report.plot_map(effects.sel(step=step), (-reach, reach), ax)
            ax.set_title(f"{phase}, step {step}")
        study.report(
            f"7. First seed: change in logit difference by {by}", effects.sel(step=run.steps[-1])
        )
    study.draw("patch-maps", figure)

    early = range(0, EARLY_STEPS, 10)
    course = run.replay(maps["head"], early, [member]).patch_effect.isel(member=0)
    heads = {
        f"layer {layer}, head {head}": course.sel(layer=layer, head=head)
        for layer, head in np.ndindex(course.shape[1:])
    }
    figure, axes = report.panels(2, 1)
    report.plot_behaviour(run.metrics, run.phases()[member], axes[0])
    report.plot_curves(heads, "step", axes[1])
    for ax in axes:
        ax.set(xscale="linear", xlim=(0, EARLY_STEPS))
    study.draw("heads-through-training", figure)


def state(study: Study, run: jaxattn.Run, members: list[int]) -> None:
    accuracy = median(at_the_end(run, probes.LinearProbe(concept="state"), members)).probe_accuracy
    study.report("7. Linear probe at the query: accuracy on each variable's value", accuracy)


def generalisation(study: Study, run: jaxattn.Run, members: list[int]) -> None:
    def under(trained: jaxattn.Run, chosen: list[int] | None, **task: int | str) -> xr.Dataset:
        return median(at_the_end(trained, probes.Accuracy(), chosen, under={"task": task}))

    longer = {f"{n} lines": under(run, members, lines=n).hard_accuracy for n in (8, 12, 16)}
    study.report("7. Trained on 8 lines: accuracy where no shortcut works", longer)
    deeper = under(run, members, depth=5)
    study.report("7. Trained to depth 3: accuracy", deeper.accuracy_by_depth)

    withheld = SPARSE | {BASE: 100, "task.pairs": "seen", "evaluate.probes": []}
    trained = study.train("binding", withheld, seeds=SEEDS, label="binding-withheld")
    pairs = {kind: under(trained, None, pairs=kind).accuracy for kind in ("seen", "unseen")}
    study.report("7. Accuracy on variable-digit pairs", pairs)
