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
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study, trained_and_untrained

SEEDS = 4
BASE = "model.position.base"
PHASES = ["chance", "heuristic", "systematic"]
# Programs that no shortcut solves, and whose value has somewhere to travel.
LONG_WAY = ("depth>=2", "answer_line>2")
FRESH_PROGRAMS = 65_536
EARLY_STEPS = 1500  # How far the heads are followed through training.
SPARSE = {"checkpoint.every": 10}
LARGER = {"train.group_size": 1}  # At width 64, a wider vmap outgrows a core's cache.
# Under the demo's AdamW, many programs of depth 2 are solved from the query's end of the chain.
MUON = {BASE: 100, "train.optimizer": "muon", "train.learning_rate": 2.5e-2, "model.key_gain": 0}
MUON |= {"evaluate.probes": [], "evaluate.growth": 0.25}


def conduct(study: Study) -> None:
    run = study.train("binding", SPARSE | {f"sweep.{BASE}": [100, 1]}, seeds=SEEDS)
    members = [member for member, swept in enumerate(run.members) if swept[BASE] == 100]
    on_phases = study.on(Finding.THREE_PHASES)
    on_chain = study.on(Finding.CHAIN)
    phases(on_phases, run, members)
    at_the_transition(on_phases, run, members)
    along_the_chain(on_chain, run, members)
    subspaces(study.on(Finding.SUBSPACES), run, members)
    through_training(on_chain, run, members[0])
    state(on_chain, run, members)
    generalisation(on_phases, run, members)
    characters(on_phases)
    larger_programs(on_phases)


def at_the_end(
    run: jaxattn.Run, probe: jaxattn.Probe, members: list[int] | None, under: dict | None = None
) -> xr.Dataset:
    return run.replay(probe, [run.steps[-1]], members, overrides=under).isel(step=0)


def median(results: xr.Dataset) -> xr.Dataset:
    return results.median("member", skipna=False)


def share_in_three_phases(timelines: Sequence[jaxattn.Timeline]) -> float:
    orders = [[p.name for p in one.phases if p.name != "transition"] for one in timelines]
    return float(np.mean([[name for name, _ in groupby(order)] == PHASES for order in orders]))


def line_1_by_depth(examples: Any) -> dict[str, float]:
    """The accuracy of answering with the constant on line 1."""
    is_right = examples.heuristics["line_1"] == examples.answer
    depths = examples.strata["depth"]
    return {f"line 1, depth {n}": is_right[depths == n].mean() for n in np.unique(depths)}


def phases(study: Study, run: jaxattn.Run, members: list[int]) -> None:
    timelines = run.phases()
    slow, fast = ([t for t in timelines if (t.member in members) == wanted] for wanted in (1, 0))
    study.check(
        "1. Base 100: share of seeds that go through the three phases",
        *(share_in_three_phases(slow), ">", 0.5, {"base 1": share_in_three_phases(fast)}),
        condition="with a whole line as one token",
    )
    steps = run.transitions()["median"].swap_dims(condition=BASE)
    delay = steps.sel({BASE: 1}) - steps.sel({BASE: 100})
    claim = "2. Transition step"
    spread = {"the range of seeds at base 100": np.ptp([t.transition_step or np.nan for t in slow])}
    study.check(
        f"{claim} at base 1 - at base 100 (inf is never)", delay, ">", 0, spread, role="context"
    )
    study.report("2. Median transition step", steps)
    study.draw("phases", report.plot_overview(run.metrics, timelines))


def at_the_transition(study: Study, run: jaxattn.Run, members: list[int]) -> None:
    """The step was chosen on the evaluation set, so fresh programs are the fair test of it."""
    fresh = {"evaluate.examples": FRESH_PROGRAMS, "evaluate.seed": 1}
    rules = {"by depth": run.phases(), "pooled": run.phases(by=None)}
    steps = {rule: {m: own[m].transition_step or 0 for m in members} for rule, own in rules.items()}
    worst = {}
    for rule, own in steps.items():
        each = [run.replay("accuracy", [step], [m], overrides=fresh) for m, step in own.items()]
        worst[rule] = np.median([one.hard_accuracy_by_depth.min() for one in each])
    error = np.sqrt(0.9 * 0.1 / min(rules["by depth"][0].hard_examples_by_level.values()))
    claim = "1. At the transition step, accuracy on fresh hard programs of the worst depth"
    study.report(claim, {"by depth": worst["by depth"]}, {"pooled": worst["pooled"]})
    gap, pooled = (abs(one - 0.9) / error for one in worst.values())
    claim = "1. Its distance from 0.9, in standard errors of the evaluation set"
    study.check(claim, gap, "<=", 2, {"under the pooled rule": pooled}, role="context")


def larger_programs(study: Study) -> None:
    run = study.train("binding-deep", LARGER, seeds=3)
    final = median(run.metrics.isel(step=-1))
    worst = final.accuracy_by_depth.min(skipna=False)
    claim = "3. 16 lines, 26 variables: accuracy"
    study.check(f"{claim} at the worst depth", worst, ">=", 0.99, line_1_by_depth(run.examples))
    study.report(f"{claim} where no shortcut works", final.hard_accuracy_by_depth)
    figure, axes = report.panels(1, 3)
    report.plot_behaviour(run.metrics, run.phases()[0], axes[0])
    axes[0].legend(loc="upper left", fontsize="xx-small", frameon=False)
    for stratum, ax in zip(("depth", "answer_line"), axes[1:], strict=True):
        accuracy = median(run.metrics)[f"hard_accuracy_by_{stratum}"].transpose(stratum, ...)
        report.plot_map(accuracy, (0, 1), ax)
    study.draw("deep", figure)


def characters(study: Study) -> None:
    """`binding-characters` is the same without the convolution, which takes far longer."""
    run = study.train("binding-char", LARGER, seeds=SEEDS)
    reached = np.mean([timeline.outcome == "systematic" for timeline in run.phases()])
    worst = run.metrics.hard_accuracy_by_depth.min("depth")
    study.check(
        "4. Character tokens: share of seeds that end systematic",
        *(reached, ">", 0.5, {"untrained": (worst.isel(step=0) >= 0.9).mean()}),
        condition="with characters as tokens, if a convolution joins them",
        expected=False,  # Its 1,500 steps are too few for depth 3 in half of the seeds.
    )
    final = median(run.metrics).hard_accuracy_by_depth.isel(step=-1)
    study.report("4. Character tokens: accuracy where no shortcut works", final)
    study.draw("characters", report.plot_overview(run.metrics, run.phases()))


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

    muon = study.train("binding", SPARSE | MUON, seeds=6, label="binding-muon")
    for run, chosen, recipe in [(muon, None, ""), (demo, members, ", under the demo's AdamW")]:
        shares, distracted = (moved(run, chosen, kind) for kind in ("root", "distractor"))
        claim = "5. Answers moved by a patch after the first layer"
        second = shares.sel(role="depth_2")
        check = partial(
            study.check, condition=None if recipe else "under Muon with zero initial keys"
        )
        control = {"if a distractor's constant changes": distracted.sel(role="depth_2")}
        check(f"{claim}, at the chain's second line{recipe}", second, ">=", 0.7, control)
        for role in ("root", "query", "off_chain"):
            share = shares.sel(role=role)
            control = {"the second line": second}
            expected = not recipe or role != "root"
            check(f"{claim}, at {role}{recipe}", share, "<=", 0.1, control, expected=expected)


def subspaces(study: Study, run: jaxattn.Run, members: list[int]) -> None:
    task = tasks.Binding()
    found = {
        "constants": probes.Subspace(concept="answer", rank=9),
        "names": probes.Subspace(concept="name", rank=task.variables - 1, counterfactual="query"),
    }

    def both_ends(probe: probes.Subspace, **changes: Any) -> xr.Dataset:
        return run.replay(probe.model_copy(update=changes), [0, run.steps[-1]], members)

    def check(claim: str, results: xr.Dataset, layer: int, **options: Any) -> None:
        own = median(results.isel(layer=layer))
        ratio, untrained = trained_and_untrained(own.subspace_moved / own.random_moved)
        study.check(f"6. Answers moved within the {claim}", ratio, ">=", 3, untrained, **options)

    constants, names = (both_ends(probe) for probe in found.values())
    # After the last layer, the readout alone would explain it.
    check("constants' subspace / a random one", constants, -1, role="context")
    claim = "constants' subspace / a random one"
    early = "a layer before the last"
    check(f"{claim}, {early}", constants, -2)
    on_chain = both_ends(found["constants"], site="layer_0.output", at="depth_2", where="depth>=2")
    check(f"{claim}, at the chain's second line after the first layer", on_chain, 0)
    check("names' subspace / a random one, after the first layer", names, 0)

    crossed = both_ends(found["names"], counterfactual="root")
    outside, inside = (median(one.isel(step=-1, layer=-2)) for one in (crossed, constants))
    claim = f"6. A changed constant, {early}: answers moved within the names' subspace / by all"
    control = {"the constants' subspace": inside.subspace_moved / inside.whole_moved}
    study.check(claim, outside.subspace_moved / outside.whole_moved, "<=", 1 / 3, control)

    constants = constants.isel(step=-1)
    names = names.isel(step=-1)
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
    random = {"a random subspace": names.sizes["direction"] / names.sizes["feature"]}
    study.report("6. Share of the constants' subspace inside the names'", shared, random)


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
    # The chain's second line reads the root, which is what a head has to learn first.
    by_role = probes.RoleAttention(at="depth_2", where=LONG_WAY)
    looks = run.replay(by_role, early, [member]).isel(member=0, layer=0).sel(role="root")
    on_root = {f"layer 0, head {n}": looks.role_attention.sel(head=n) for n in looks["head"].values}
    on_root["uniform attention"] = looks.role_attention_uniform
    figure, axes = report.panels(3, 1)
    report.plot_curves(on_root, "step", axes[2])
    axes[2].set_ylabel("attention from line 2 of the chain\nto its root")
    report.plot_behaviour(run.metrics, run.phases()[member], axes[0])
    report.plot_curves(heads, "step", axes[1])
    for ax in axes:
        ax.set(xscale="linear", xlim=(0, EARLY_STEPS))
    study.draw("heads-through-training", figure)


def state(study: Study, run: jaxattn.Run, members: list[int]) -> None:
    found = median(at_the_end(run, probes.LinearProbe(concept="state"), members))
    examples = jax.tree.map(jax.numpy.asarray, run.examples.as_batch())
    values = np.asarray(jax.jit(jax.vmap(run.member_task(0).concepts))(examples)["state"])
    control = {
        "line 1's constant": (values == run.examples.heuristics["line_1"])[values >= 0].mean(),
        "untrained, in its best layer": found.probe_accuracy_untrained.max(),
    }
    claim = "7. Linear probe at the query: accuracy on each variable's value"
    study.report(claim, found.probe_accuracy, control)


def generalisation(study: Study, run: jaxattn.Run, members: list[int]) -> None:
    def under(trained: jaxattn.Run, chosen: list[int] | None, **task: int | str) -> xr.Dataset:
        return median(at_the_end(trained, probes.Accuracy(), chosen, under={"task": task}))

    guess = {"guessing": run.examples.chance}
    longer = {f"{n} lines": under(run, members, lines=n).hard_accuracy for n in (8, 12, 16)}
    study.report("7. Trained on 8 lines: accuracy where no shortcut works", longer, guess)
    deeper = under(run, members, depth=5)
    batch = partial(tasks.Binding(depth=5).batch, size=4096)
    shortcut = line_1_by_depth(jax.device_get(jax.jit(batch)(seeded_key(study.seed))))
    study.report("7. Trained to depth 3: accuracy", deeper.accuracy_by_depth, shortcut)
    claim = "7. Trained to depth 3: accuracy where no shortcut works"
    study.report(claim, deeper.hard_accuracy_by_depth, guess)

    withheld = SPARSE | {BASE: 100, "task.pairs": "seen", "evaluate.probes": []}
    trained = study.train(
        "binding", withheld | {"evaluate.growth": 0.25}, seeds=SEEDS, label="binding-withheld"
    )
    pairs = {kind: under(trained, None, pairs=kind).hard_accuracy for kind in ("seen", "unseen")}
    study.report("7. Variable-digit pairs: accuracy where no shortcut works", pairs, guess)
