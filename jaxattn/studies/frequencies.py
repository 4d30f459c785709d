"""Which RoPE angles suit which task. After Urrutia et al. (2511.11579)."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import xarray as xr
from flax.traverse_util import flatten_dict, unflatten_dict
from matplotlib.axes import Axes

import jaxattn
from jaxattn import probes, report, tasks, theory
from jaxattn.probes.head_scores.shuffles import with_shuffled_heads
from jaxattn.runtime.randomness import seeded_key
from jaxattn.settings import with_numbers
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Figures, Study, at_the_end, median, trained_and_untrained

ANGLE = "model.position.base_angle"
MASK = "model.position.plane_mask"
SEEDS = 3
SOLVED = 0.95
# The score that should be high in each task's head, and the one that should be low.
KINDS = {"index": ("positional", "symbolic"), "retrieval": ("symbolic", "positional")}
QUERY = "layer_0.attention.query.kernel"
# Shapes by position show only at the edge of a task's band of angles, and most clearly when small.
SMALL = {"task.length": 16, "task.symbols": 8, "train.learning_rate": 1e-2, "train.steps": 1500}
EDGES = {"index": [0.15, 0.25, 0.35], "retrieval": [0.45, 0.6, 0.75]}
FOUR_PLANES = {
    "model.query_key_width": 8,
    "model.position.angles": [base_angle * np.pi / 32 for base_angle in (4, 1, 0.05, 0)],
    "evaluate.probes": ["plane_scores"],
    "train.steps": 1500,
}
MASKS = {"all planes": [1, 1, 1, 1], "fast only": [1, 1, 0, 0], "slow only": [0, 0, 1, 1]}


def conduct(study: Study) -> None:
    hand_built_heads(study.on(Finding.PURE_HEADS))
    runs = {name: study.train(name, {}, seeds=SEEDS) for name in ("index", "retrieval")}
    index_by_angle(study.on(Finding.PLANE_SPEEDS), final(runs["index"]).accuracy)
    retrieval_by_angle(study.on(Finding.PLANE_SPEEDS), final(runs["retrieval"]).accuracy)
    trained_heads(study.on(Finding.PURE_HEADS), runs)
    exclusion(study.on(Finding.EXCLUSION), runs)
    answer_positions(study.on(Finding.U_SHAPES), runs)
    peak_attention(study.on(Finding.U_SHAPES))
    two_planes(study.on(Finding.TWO_PLANES), runs)
    masked_planes(study.on(Finding.PLANE_SPEEDS))


def course(run: jaxattn.Run) -> xr.Dataset:
    """Return the metrics of the model's only head."""
    return run.metrics.isel(layer=0, head=0)


def final(run: jaxattn.Run) -> xr.Dataset:
    return course(run).isel(step=-1)


def by_angle(values: xr.DataArray) -> xr.DataArray:
    return values.groupby(ANGLE).median("member", skipna=False)


def measure_head(task: jaxattn.Task, model: jaxattn.Model, seed: int) -> dict[str, jax.Array]:
    """Return a head's scores and accuracy, and as `shuffled` its accuracy with shuffled weights."""
    examples = task.batch(seeded_key(seed), 4096)
    shuffled = with_shuffled_heads(model, model.attention_layers(), jax.numpy.int32(0), 1)
    results = dict(probes.Scores(shuffles=0)(model, task, examples))
    results["accuracy"] = probes.Accuracy()(model, task, examples)["accuracy"]
    results["shuffled"] = probes.Accuracy()(shuffled, task, examples)["accuracy"]
    return {name: result.values.mean() for name, result in results.items()}


def hand_built_heads(study: Study) -> None:
    index = tasks.Index()
    retrieval = tasks.Retrieval()
    induction = tasks.PartialInduction()
    heads = [
        (index, theory.index_head(index)),
        (retrieval, theory.retrieval_head(retrieval)),
        (induction, theory.partial_induction_head(induction)),
    ]
    by_task = {}
    for task, model in heads:
        results = jax.jit(partial(measure_head, task, seed=study.seed))(model)
        by_task[task.name] = results
        claim = f"1. Hand-built {task.name} head: accuracy"
        study.check(claim, results["accuracy"], ">=", 1, {"shuffled": results["shuffled"]})
    for name, other in [("index", "retrieval"), ("retrieval", "index")]:
        high, low = KINDS[name]
        scores = by_task[name]
        claim = f"1. Hand-built {name} head"
        label = f"the {other} head"
        study.check(f"{claim}: {high}", scores[high], ">=", 0.9, {label: by_task[other][high]})
        study.check(f"{claim}: {low}", scores[low], "<=", 0.1, {label: by_task[other][low]})


def index_by_angle(study: Study, accuracy: xr.DataArray) -> None:
    """An angle that suits the task is the control for one that does not, and the reverse."""
    medians = by_angle(accuracy)
    best = medians.max()
    still = medians.sel({ANGLE: 0})
    study.check("2. Index: accuracy at its best angle", best, ">=", 0.95, {"angle 0": still})
    study.check("2. Index: accuracy at angle 0", still, "<=", 0.25, {"its best angle": best})


def retrieval_by_angle(study: Study, accuracy: xr.DataArray) -> None:
    medians = by_angle(accuracy)
    still = medians.sel({ANGLE: 0})
    fast = medians.sel({ANGLE: 2})
    study.check("2. Retrieval: accuracy at angle 0", still, ">=", 0.85, {"base angle 2": fast})
    study.check("2. Retrieval: accuracy at base angle 2", fast, "<=", 0.5, {"angle 0": still})


def trained_heads(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    figure, axes = report.panels(1, 2)
    for (name, run), ax in zip(runs.items(), axes, strict=True):
        high, low = KINDS[name]
        last = final(run)
        best = float(by_angle(last.accuracy).idxmax())
        at_best = last.isel(member=last[ANGLE].values == best)
        scores = median(at_best)
        # At angle 0 any sharp head is symbolic, so these say little without their control.
        shuffled = {"shuffled": scores[f"{high}_shuffled"] - scores[f"{low}_shuffled"]}
        claim = f"3. {name.capitalize()} at its best angle: {high} - {low}"
        study.check(claim, scores[high] - scores[low], ">", 0, shuffled, role="context")

        member = int(at_best.member[0])
        vectors = run.replay("queries_and_keys", [run.steps[-1]], [member]).isel(example=0)
        report.plot_queries_and_keys(vectors, run.examples.strata["answer_position"][0], ax)
        ax.set_title(f"{name}, base angle {best:g}")
    study.draw("queries-and-keys", figure)


def exclusion(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    """Every head at every evaluation. A focused one spreads over the equivalent of two keys."""
    names = ["positional", "symbolic", "entropy"]
    heads = xr.concat([course(run)[names] for run in runs.values()], "task")
    lower = np.minimum(heads.positional, heads.symbolic)
    keys = np.exp(heads.entropy)
    is_uniform = keys >= 0.9 * tasks.Index().length
    control = {"nearly uniform heads": lower.where(is_uniform).max()}
    claim = "3. The lower of a head's two scores, at its highest over focused heads"
    study.check(claim, lower.where(keys <= 2).max(), "<=", 0.5, control)


def outer_and_middle(values: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """Average over the two outer quarters of the answer's positions, and over the other two."""
    quarter = 4 * values.answer_position // values.sizes["answer_position"]
    is_middle = quarter.isin([1, 2])
    outer = values.where(~is_middle).mean("answer_position")
    middle = values.where(is_middle).mean("answer_position")
    return outer, middle


def answer_positions(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    def check(name: str, run: jaxattn.Run, suffix: str = "") -> None:
        outer, middle = outer_and_middle(run.metrics.accuracy_by_answer_position)
        if name == "index":
            shape = "the U, outer - middle"
            gaps = outer - middle
        else:
            shape = "the inverted U, middle - outer"
            gaps = middle - outer
        gap, untrained = trained_and_untrained(by_angle(gaps).max(ANGLE))
        claim = f"4. {name.capitalize()}: {shape} quarters{suffix}"
        condition = "at the best of several angles"
        study.check(claim, gap, ">=", 0.03, untrained, condition=condition)

    figure, axes = report.panels(1, 2)
    for (name, edges), ax in zip(EDGES.items(), axes, strict=True):
        small = study.train(name, SMALL | {f"sweep.{ANGLE}": edges}, seeds=6, label=f"{name}-edge")
        check(name, small)
        check(name, runs[name], suffix=", at 32 tokens")

        accuracy = final(small).accuracy_by_answer_position
        curves = {f"base angle {angle:g}": seeds for angle, seeds in accuracy.groupby(ANGLE)}
        report.plot_curves(curves, "answer_position", ax)
        ax.set(title=name, ylabel="accuracy")
    study.draw("answer-position", figure)


def attention_on_the_answer(
    task: jaxattn.Task, model: jaxattn.Model, factor: complex, seed: int
) -> xr.DataArray:
    """Measure it by the answer's position, after `factor` has scaled and turned the query."""
    turn = np.array([[factor.real, factor.imag], [-factor.imag, factor.real]], np.float32)
    params = flatten_dict(model.params, sep=".")
    params[QUERY] = params[QUERY] @ turn
    changed = model.with_params(unflatten_dict(params, sep="."))
    batch = task.batch(seeded_key(seed), 4096)
    pattern = changed(batch, last=1).activations["layer_0.pattern"]
    from_query = np.asarray(pattern[:, 0, -1])
    positions = np.asarray(batch.strata["answer_position"])
    on_answer = from_query[np.arange(len(positions)), positions]
    peaks = xr.DataArray(on_answer, {"answer_position": positions})
    return peaks.groupby("answer_position").mean().rename("attention on the answer")


def outer_over_middle(values: xr.DataArray) -> xr.DataArray:
    outer, middle = outer_and_middle(values)
    return outer / middle


def peak_attention(study: Study) -> None:
    """The hand-built heads, with queries short enough that their attention is not saturated."""
    figure, axes = report.panels(1, 2)
    peaks_of_index(study, axes[0])
    peaks_of_retrieval(study, axes[1])
    study.draw("peak-attention", figure)


def peaks_of_index(study: Study, ax: Axes) -> None:
    task = tasks.Index()
    measure = partial(attention_on_the_answer, task, seed=study.seed)
    full_turn = theory.index_head(task, 2 * np.pi / task.length)
    curves = {
        "half a turn": measure(theory.index_head(task), factor=0.001),
        "a full turn, which has no ends": measure(full_turn, factor=0.004),
    }
    controls = {name: outer_over_middle(curve) for name, curve in curves.items()}
    ratio = controls.pop("half a turn")
    claim = "4. Hand-built Index head: attention on the answer, outer / middle quarters"
    study.check(claim, ratio, ">=", 1.1, controls)
    report.plot_curves(curves, "answer_position", ax)
    ax.set_title("hand-built Index head")


def peaks_of_retrieval(study: Study, ax: Axes) -> None:
    task = tasks.Retrieval()
    measure = partial(attention_on_the_answer, task, seed=study.seed)
    still = theory.retrieval_head(task)
    angle = 0.25 * np.pi / task.length
    architecture = with_numbers(still.architecture, {"position.angles": (angle,)})
    turning = replace(still, architecture=architecture)
    to_middle = (task.length + 1) / 2
    curves = {
        "turned to the middle": measure(turning, factor=0.1 * np.exp(-1j * angle * to_middle)),
        "angle 0": measure(still, factor=0.1),
        "not turned": measure(turning, factor=0.1),
    }
    controls = {name: outer_over_middle(curve) ** -1 for name, curve in curves.items()}
    ratio = controls.pop("turned to the middle")
    claim = "4. Hand-built Retrieval head: attention on the answer, middle / outer quarters"
    condition = "for a hand-built Retrieval head that is turned to the middle"
    study.check(claim, ratio, ">=", 1.1, controls, condition=condition)
    report.plot_curves(curves, "answer_position", ax)
    ax.set_title("hand-built Retrieval head")


def by_planes(accuracy: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """Part the members that have one plane from those that have two."""
    is_single = accuracy[ANGLE].notnull().values
    return accuracy.isel(member=is_single), accuracy.isel(member=~is_single)


def lead_of_two_planes(accuracy: xr.DataArray) -> tuple[xr.DataArray, Figures]:
    single, double = by_planes(accuracy)
    return trained_and_untrained(median(double) - by_angle(single).max(ANGLE))


def scores_of_solvers(results: xr.Dataset) -> xr.Dataset:
    """Return the scores of the members with one plane that solve their task."""
    is_solver = results[ANGLE].notnull() & (results.accuracy >= SOLVED)
    return results[["positional", "symbolic"]].isel(member=is_solver.values)


def share_pure(scores: xr.Dataset) -> xr.DataArray:
    higher = np.maximum(scores.positional, scores.symbolic)
    lower = np.minimum(scores.positional, scores.symbolic)
    return ((higher >= 0.9) & (lower <= 0.1)).sum() / max(scores.sizes["member"], 1)


def pure_solvers(study: Study, run: jaxattn.Run, others: dict[str, jaxattn.Run]) -> None:
    """The paper's theorem excludes only pure heads, which a head with one plane need not be."""
    results = at_the_end(run, ["accuracy", probes.Scores(shuffles=0)]).isel(layer=0, head=0)
    solvers = scores_of_solvers(results)
    _, double = by_planes(results.accuracy)
    at_angle_0 = {"one plane at angle 0": by_angle(results.accuracy).sel({ANGLE: 0})}
    claim = "5. Partial induction: accuracy with two planes"
    study.check(claim, median(double), ">=", SOLVED, at_angle_0, role="premise")
    control = {name: share_pure(scores_of_solvers(final(one))) for name, one in others.items()}
    claim = "5. Partial induction: share of the solving one-plane heads that score as pure"
    study.check(claim, share_pure(solvers), "<=", 0, control)
    counted = {"heads": solvers.sizes["member"]}
    means = {str(name): scores.sum() / max(len(scores), 1) for name, scores in solvers.items()}
    study.report("5. Those heads: their number, and mean scores", counted | means)


def two_planes(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    claim = "5. Partial induction: two planes - the best single plane"
    brief = study.train("partial-induction", {}, seeds=SEEDS)
    lead, untrained = lead_of_two_planes(brief.metrics.accuracy)
    # A lead after 1,500 steps shows that a second plane helps, and not that it is needed.
    study.check(claim, lead, ">=", 0.1, untrained, role="context")

    changes = {"train.steps": 6000, "evaluate.probes": []}
    longer = study.train(
        "partial-induction", changes, seeds=SEEDS, label="partial-induction-longer"
    )
    pure_solvers(study, longer, runs)
    at_32 = longer.metrics.accuracy
    lead, untrained = lead_of_two_planes(at_32)
    study.check(f"{claim}, at convergence", lead, ">=", 0.1, untrained)
    doubled = {"task.extra_tokens": 32}
    at_64 = longer.replay("accuracy", [0, longer.steps[-1]], overrides=doubled).accuracy
    lead, untrained = lead_of_two_planes(at_64)
    study.check(f"{claim}, at 64 tokens", lead, ">=", 0.1, untrained)
    for length, accuracy in [(64, at_64), (32, at_32)]:
        single, double = by_planes(accuracy.isel(step=-1))
        claim = f"5. Partial induction at convergence, {length} tokens: one plane"
        study.report(claim, by_angle(single), {"two planes": double.median()})

    single, double = by_planes(at_32.isel(step=-1))
    curves = {name: final(run).accuracy for name, run in runs.items()}
    curves["partial induction"] = single
    figure, ax = report.panels(1, 1)
    ax.axhline(double.median(), color="black", linestyle=":", label="partial induction, 2 planes")
    report.plot_curves(curves, ANGLE, ax)
    ax.set_ylim(0, 1.02)
    study.draw("accuracy-by-angle", figure)


def masked_planes(study: Study) -> None:
    figure, axes = report.panels(2, 3)
    for name, row in zip(("index", "retrieval"), axes, strict=True):
        sweep = {"sweep": [{MASK: list(MASKS.values())}]}
        run = study.train(name, FOUR_PLANES | sweep, seeds=SEEDS, label=f"{name}-planes")
        withheld = {}
        masked = {}
        unmasked = [member for member, swept in enumerate(run.members) if all(swept[MASK])]
        for label, mask in MASKS.items():
            members = [member for member, swept in enumerate(run.members) if swept[MASK] == mask]
            withheld[label] = final(run).accuracy.sel(member=members).median(skipna=False)
            after = run.replay("accuracy", [run.steps[-1]], unmasked, overrides={MASK: mask})
            masked[label] = after.accuracy.median(skipna=False)
        study.report(f"6. {name.capitalize()}: accuracy with planes masked after training", masked)
        study.report(f"6. {name.capitalize()}: accuracy with planes withheld in training", withheld)

        for score, ax in zip(("positional", "symbolic", "share"), row, strict=True):
            report.plot_plane_scores(run.metrics[f"plane_{score}"].sel(member=unmasked[0]), ax)
            ax.set_yticks(range(4), ["4", "1", "0.05", "0"])
            ax.set(title=name, ylabel="the plane's base angle")
    study.draw("scores-by-plane", figure)
