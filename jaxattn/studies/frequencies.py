"""Which RoPE angles suit which task. After Urrutia et al. (2511.11579)."""

import jax
import numpy as np
import xarray as xr

import jaxattn
from jaxattn import probes, report, tasks, theory
from jaxattn.randomness import seeded_key
from jaxattn.studies.claims import Study

ANGLE = "model.position.base_angle"
MASK = "model.position.plane_mask"
SEEDS = 3
# Shapes by position show only at the edge of a task's band of angles, and most clearly when small.
SMALL = {"task.length": 16, "task.symbols": 8, "train.learning_rate": 1e-2, "train.steps": 1500}
EDGES = {"index": [0.15, 0.25, 0.35], "retrieval": [0.45, 0.6, 0.75]}
FOUR_PLANES = {
    "model.query_key_width": 8,
    "model.position.angles": [base_angle * np.pi / 32 for base_angle in (4, 1, 0.05, 0)],
    "evaluate.probes": ["scores", "plane_scores"],
    "train.steps": 1500,
}
MASKS = {"all planes": [1, 1, 1, 1], "fast only": [1, 1, 0, 0], "slow only": [0, 0, 1, 1]}


def conduct(study: Study) -> None:
    hand_built_heads(study)
    runs = {name: study.train(name, {}, seeds=SEEDS) for name in ("index", "retrieval")}
    angles(study, runs)
    answer_positions(study)
    two_planes(study, runs)
    masked_planes(study)


def final(run: jaxattn.Run) -> xr.Dataset:
    return run.metrics.isel(step=-1, layer=0, head=0)


def by_angle(values: xr.DataArray) -> xr.DataArray:
    return values.groupby(ANGLE).median(skipna=False)


def hand_built_heads(study: Study) -> None:
    index, retrieval, induction = tasks.Index(), tasks.Retrieval(), tasks.PartialInduction()
    for task, model, kinds in [
        (index, theory.index_head(index), ("positional", "symbolic")),
        (retrieval, theory.retrieval_head(retrieval), ("symbolic", "positional")),
        (induction, theory.partial_induction_head(induction), None),
    ]:

        def measure(
            key: jax.Array, task: jaxattn.Task = task, model: jaxattn.Model = model
        ) -> dict:
            examples = task.batch(key, 4096)
            return probes.Accuracy()(model, task, examples) | probes.Scores()(model, task, examples)

        found = {k: v.values.mean() for k, v in jax.jit(measure)(seeded_key(study.seed)).items()}
        study.check(f"1. Hand-built {task.name} head: accuracy", found["accuracy"], ">=", 1)
        if kinds:
            study.check(f"1. Hand-built {task.name} head: {kinds[0]}", found[kinds[0]], ">=", 0.9)
            study.check(f"1. Hand-built {task.name} head: {kinds[1]}", found[kinds[1]], "<=", 0.1)


def angles(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    index, retrieval = (by_angle(final(run).accuracy) for run in runs.values())
    study.check("2. Index: accuracy at its best angle", index.max(), ">=", 0.95)
    study.check("2. Index: accuracy at angle 0", index.sel({ANGLE: 0}), "<=", 0.25)
    study.check("2. Retrieval: accuracy at angle 0", retrieval.sel({ANGLE: 0}), ">=", 0.85)
    study.check("2. Retrieval: accuracy at base angle 2", retrieval.sel({ANGLE: 2}), "<=", 0.5)

    figure, axes = report.panels(1, 2)
    kinds = [("positional", "symbolic"), ("symbolic", "positional")]
    for (name, run), (high, low), ax in zip(runs.items(), kinds, axes, strict=True):
        last = final(run)
        best = float(by_angle(last.accuracy).idxmax())
        lead = by_angle(last[high] - last[low]).sel({ANGLE: best})
        study.check(f"3. {name.capitalize()} at its best angle: {high} - {low}", lead, ">", 0)

        member = int(last.member[last[ANGLE] == best][0])
        vectors = run.replay("queries_and_keys", [run.steps[-1]], [member]).isel(example=0)
        report.plot_queries_and_keys(vectors, run.examples.strata["answer_position"][0], ax)
        ax.set_title(f"{name}, base angle {best:g}")
    study.draw("queries-and-keys", figure)


def answer_positions(study: Study) -> None:
    figure, axes = report.panels(1, 2)
    for (name, edges), sign, ax in zip(EDGES.items(), (1, -1), axes, strict=True):
        run = study.train(name, SMALL | {f"sweep.{ANGLE}": edges}, seeds=6, label=f"{name}-edge")
        accuracy = final(run).accuracy_by_answer_position
        is_middle = (accuracy.answer_position >= 4) & (accuracy.answer_position < 12)
        outer, middle = (accuracy.where(m).mean("answer_position") for m in (~is_middle, is_middle))
        shape = "the U, outer - middle" if sign > 0 else "the inverted U, middle - outer"
        gap = by_angle(sign * (outer - middle)).max()
        study.check(f"4. {name.capitalize()}: {shape} quarters", gap, ">=", 0.03)

        curves = {f"base angle {angle:g}": part for angle, part in accuracy.groupby(ANGLE)}
        report.plot_curves(curves, "answer_position", ax)
        ax.set(title=name, ylabel="accuracy")
    study.draw("answer-position", figure)


def two_planes(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    accuracy = final(study.train("partial-induction", {}, seeds=SEEDS)).accuracy
    single, double = accuracy[accuracy[ANGLE].notnull()], accuracy[accuracy[ANGLE].isnull()]
    gain = double.median(skipna=False) - by_angle(single).max()
    study.check("5. Partial induction: two planes - the best single plane", gain, ">=", 0.1)
    # One slow enough plane can solve the task too, so the gap depends on how long training is.
    longer = {"train.steps": 4500, "sweep": [{ANGLE: [0.05, 0.1]}]}
    later = final(study.train("partial-induction", longer, seeds=SEEDS, label="one-plane-longer"))
    study.report(
        "5. Partial induction: one plane, trained 3 times as long", by_angle(later.accuracy)
    )

    figure, ax = report.panels(1, 1)
    ax.axhline(double.median(), color="black", linestyle=":", label="partial induction, 2 planes")
    curves = {name: final(run).accuracy for name, run in runs.items()}
    report.plot_curves(curves | {"partial induction": single}, ANGLE, ax)
    ax.set_ylim(0, 1.02)
    study.draw("accuracy-by-angle", figure)


def masked_planes(study: Study) -> None:
    figure, axes = report.panels(2, 3)
    for name, row in zip(("index", "retrieval"), axes, strict=True):
        sweep = {"sweep": [{MASK: list(MASKS.values())}]}
        run = study.train(name, FOUR_PLANES | sweep, seeds=SEEDS, label=f"{name}-planes")
        withheld, masked = {}, {}
        whole = [m for m, swept in enumerate(run.members) if all(swept[MASK])]
        for label, mask in MASKS.items():
            members = [m for m, swept in enumerate(run.members) if swept[MASK] == mask]
            withheld[label] = final(run).accuracy.sel(member=members).median(skipna=False)
            after = run.replay("accuracy", [run.steps[-1]], whole, overrides={MASK: mask})
            masked[label] = after.accuracy.median(skipna=False)
        study.report(f"6. {name.capitalize()}: accuracy with planes masked after training", masked)
        study.report(f"6. {name.capitalize()}: accuracy with planes withheld in training", withheld)

        for score, ax in zip(("positional", "symbolic", "share"), row, strict=True):
            report.plot_plane_scores(run.metrics[f"plane_{score}"].sel(member=whole[0]), ax)
            ax.set_yticks(range(4), ["4", "1", "0.05", "0"])
            ax.set(title=name, ylabel="the plane's base angle")
    study.draw("scores-by-plane", figure)
