"""The part of the study `binding` that looks inside the model, by patching and probing."""

from typing import Any

import jax
import numpy as np
import xarray as xr

import jaxattn
from jaxattn import probes, report, tasks
from jaxattn.studies.claims import Role
from jaxattn.studies.study import Study, at_the_end, median, trained_and_untrained

# Programs that no shortcut solves, and whose value has somewhere to travel.
LONG_WAY = ("depth>=2", "answer_line>2")
EARLY_STEPS = 1500  # How far the heads are followed through training.


def along_the_chain(
    study: Study, run: jaxattn.Run, members: list[int] | None, is_demo: bool
) -> None:
    """Patch each line after the first layer, in the demo's models or in those that Muon trained."""

    def moved(counterfactual: str) -> xr.DataArray:
        probe = probes.Patch(
            site="layer_0.output",
            by="role",
            where=LONG_WAY,
            counterfactual=counterfactual,
            examples=512,
        )
        return median(at_the_end(run, probe, members)).patch_moved.sel(layer=0)

    recipe = ", under the demo's AdamW" if is_demo else ""
    condition = None if is_demo else "under Muon with zero initial keys"
    claim = "5. Answers moved by a patch after the first layer"
    by_role = moved("root")
    second_line = by_role.sel(role="depth_2")
    study.check(
        f"{claim}, at the chain's second line{recipe}",
        second_line,
        ">=",
        0.7,
        control={"if a distractor's constant changes": moved("distractor").sel(role="depth_2")},
        condition=condition,
    )
    for role in ("root", "query", "off_chain"):
        study.check(
            f"{claim}, at {role}{recipe}",
            by_role.sel(role=role),
            "<=",
            0.1,
            control={"the second line": second_line},
            condition=condition,
        )


def subspaces(study: Study, run: jaxattn.Run, members: list[int]) -> None:
    task = tasks.Binding()
    of_constants = probes.Subspace(concept="answer", rank=9)
    of_names = probes.Subspace(concept="name", rank=task.variables - 1, counterfactual="query")

    def at_both_ends(probe: probes.Subspace, **changes: Any) -> xr.Dataset:
        return run.replay(probe.model_copy(update=changes), [0, run.steps[-1]], members)

    def check(claim: str, results: xr.Dataset, layer: int, role: Role = "evidence") -> None:
        shares = median(results.isel(layer=layer))
        ratio, untrained = trained_and_untrained(shares.subspace_moved / shares.random_moved)
        study.check(f"6. Answers moved within the {claim}", ratio, ">=", 3, untrained, role=role)

    constants = at_both_ends(of_constants)
    names = at_both_ends(of_names)
    claim = "constants' subspace / a random one"
    # After the last layer, the readout alone would explain it.
    check(claim, constants, layer=-1, role="context")
    check(f"{claim}, a layer before the last", constants, layer=-2)
    on_chain = at_both_ends(of_constants, site="layer_0.output", at="depth_2", where="depth>=2")
    check(f"{claim}, at the chain's second line after the first layer", on_chain, layer=0)
    check("names' subspace / a random one, after the first layer", names, layer=0)

    crossed = at_both_ends(of_names, counterfactual="root")
    outside = median(crossed.isel(step=-1, layer=-2))
    inside = median(constants.isel(step=-1, layer=-2))
    study.check(
        "6. A changed constant, a layer before the last: "
        "answers moved within the names' subspace / by all",
        outside.subspace_moved / outside.whole_moved,
        "<=",
        1 / 3,
        control={"the constants' subspace": inside.subspace_moved / inside.whole_moved},
    )

    trained = {"constants": constants.isel(step=-1), "names": names.isel(step=-1)}
    swaps_by_layer(study, trained, task)
    overlap(study, trained["constants"], trained["names"])


def swaps_by_layer(study: Study, subspaces: dict[str, xr.Dataset], task: jaxattn.Task) -> None:
    figure, axes = report.panels(2, 3)
    for (name, results), row in zip(subspaces.items(), axes, strict=True):
        shares = results[["subspace_moved", "random_moved", "whole_moved"]]
        study.report(f"6. Answers moved by swaps of {name}", median(shares).to_dataarray("swap"))
        layer = int(median(results).subspace_moved.idxmax())
        report.plot_subspace(results.isel(member=0, layer=layer), task.vocabulary, row[0])
        row[0].set_title(f"{name}, at the query after layer {layer}")
        curves = {str(swap).removesuffix("_moved"): share for swap, share in shares.items()}
        report.plot_curves(curves, "layer", row[1])
        report.plot_curves({name: results.subspace_accuracy}, "layer", row[2])
        row[1].set(ylabel="answers moved", ylim=(0, 1.02))
        row[2].set(ylabel="the classifier's accuracy", ylim=(0, 1.02))
    study.draw("subspaces", figure)


def overlap(study: Study, constants: xr.Dataset, names: xr.Dataset) -> None:
    names_basis = names.subspace_basis.rename(direction="other")
    cosines = xr.dot(constants.subspace_basis, names_basis, dim="feature")
    shared = (cosines**2).sum("other").mean("direction")
    control = {"a random subspace": names.sizes["direction"] / names.sizes["feature"]}
    study.report("6. Share of the constants' subspace inside the names'", median(shared), control)


def patches_by_phase(study: Study, run: jaxattn.Run, member: int) -> None:
    ends = {phase.name: phase.end - 1 for phase in run.phases()[member].phases}
    patches = {
        "role": probes.Patch(site="output", by="role", where=LONG_WAY),
        "head": probes.Patch(site="head_output", by="head", where=LONG_WAY),
    }
    figure, axes = report.panels(2, len(ends))
    for (by, probe), row in zip(patches.items(), axes.reshape(2, -1), strict=True):
        effects = run.replay(probe, ends.values(), [member]).patch_effect.isel(member=0)
        largest = float(abs(effects).max())
        for (phase, step), ax in zip(ends.items(), row, strict=True):
            report.plot_map(effects.sel(step=step), (-largest, largest), ax)
            ax.set_title(f"{phase}, step {step}")
        final = effects.sel(step=run.steps[-1])
        study.report(f"7. First seed: change in logit difference by {by}", final)
    study.draw("patch-maps", figure)


def heads_through_training(study: Study, run: jaxattn.Run, member: int) -> None:
    steps = range(0, EARLY_STEPS, 10)
    patch = probes.Patch(site="head_output", by="head", where=LONG_WAY)
    effects = run.replay(patch, steps, [member]).patch_effect.isel(member=0)
    by_head = {
        f"layer {layer}, head {head}": effects.sel(layer=layer, head=head)
        for layer, head in np.ndindex(effects.shape[1:])
    }
    # The chain's second line reads the root, which is what a head has to learn first.
    by_role = run.replay(probes.RoleAttention(at="depth_2", where=LONG_WAY), steps, [member])
    on_root = by_role.isel(member=0, layer=0).sel(role="root")
    attention = {
        f"layer 0, head {head}": on_root.role_attention.sel(head=head)
        for head in on_root["head"].values
    }
    attention["uniform attention"] = on_root.role_attention_uniform

    figure, axes = report.panels(3, 1)
    report.plot_behaviour(run.metrics, run.phases()[member], axes[0])
    report.plot_curves(by_head, "step", axes[1])
    report.plot_curves(attention, "step", axes[2])
    axes[2].set_ylabel("attention from line 2 of the chain\nto its root")
    for ax in axes:
        ax.set(xscale="linear", xlim=(0, EARLY_STEPS))
    study.draw("heads-through-training", figure)


def state(study: Study, run: jaxattn.Run, members: list[int]) -> None:
    results = median(at_the_end(run, probes.LinearProbe(concept="state"), members))
    examples = jax.tree.map(jax.numpy.asarray, run.examples.as_batch())
    concepts = jax.jit(jax.vmap(run.member_task(0).concepts))(examples)
    values = np.asarray(concepts["state"])
    is_line_1 = values == run.examples.heuristics["line_1"]
    control = {
        "line 1's constant": is_line_1[values >= 0].mean(),
        "untrained, in its best layer": results.probe_accuracy_untrained.max(),
    }
    claim = "7. Linear probe at the query: accuracy on each variable's value"
    study.report(claim, results.probe_accuracy, control)
