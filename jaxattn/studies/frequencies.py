"""Which RoPE angles suit which task. After Urrutia et al. (2511.11579)."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import xarray as xr
from flax.traverse_util import flatten_dict, unflatten_dict

import jaxattn
from jaxattn import probes, report, tasks, theory
from jaxattn.probes.head_scores.shuffles import with_shuffled_heads
from jaxattn.runtime.randomness import seeded_key
from jaxattn.settings import with_numbers
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Figures, Study, trained_and_untrained

ANGLE = "model.position.base_angle"
MASK = "model.position.plane_mask"
SEEDS = 3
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
    angles(study.on(Finding.PLANE_SPEEDS), runs)
    trained_heads(study.on(Finding.PURE_HEADS), runs)
    exclusion(study.on(Finding.EXCLUSION), runs)
    answer_positions(study.on(Finding.U_SHAPES), runs)
    peak_attention(study.on(Finding.U_SHAPES))
    two_planes(study.on(Finding.TWO_PLANES), runs)
    masked_planes(study.on(Finding.PLANE_SPEEDS))


def course(run: jaxattn.Run) -> xr.Dataset:
    return run.metrics.isel(layer=0, head=0)


def final(run: jaxattn.Run) -> xr.Dataset:
    return course(run).isel(step=-1)


def by_angle(values: xr.DataArray) -> xr.DataArray:
    return values.groupby(ANGLE).median("member", skipna=False)


def hand_built_heads(study: Study) -> None:
    index = tasks.Index()
    retrieval = tasks.Retrieval()
    induction = tasks.PartialInduction()
    found = {}
    for task, model in [
        (index, theory.index_head(index)),
        (retrieval, theory.retrieval_head(retrieval)),
        (induction, theory.partial_induction_head(induction)),
    ]:

        def measure(model: jaxattn.Model, task: jaxattn.Task = task) -> dict[str, jax.Array]:
            examples = task.batch(seeded_key(study.seed), 4096)
            shuffled = with_shuffled_heads(model, model.attention_layers(), jax.numpy.int32(0), 1)
            results = probes.Scores(shuffles=0)(model, task, examples) | {
                name: probes.Accuracy()(one, task, examples)["accuracy"]
                for name, one in {"accuracy": model, "shuffled": shuffled}.items()
            }
            return {name: result.values.mean() for name, result in results.items()}

        own = found[task.name] = jax.jit(measure)(model)
        claim = f"1. Hand-built {task.name} head: accuracy"
        study.check(claim, own["accuracy"], ">=", 1, {"shuffled": own["shuffled"]})
    for (name, (high, low)), other in zip(KINDS.items(), reversed(KINDS), strict=True):
        claim = f"1. Hand-built {name} head"
        label = f"the {other} head"
        study.check(f"{claim}: {high}", found[name][high], ">=", 0.9, {label: found[other][high]})
        study.check(f"{claim}: {low}", found[name][low], "<=", 0.1, {label: found[other][low]})


def angles(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    """Each task at an angle that suits it is the control for one that does not, and the reverse."""
    index, retrieval = (by_angle(final(run).accuracy) for run in runs.values())
    best = index.max()
    still = index.sel({ANGLE: 0})
    study.check("2. Index: accuracy at its best angle", best, ">=", 0.95, {"angle 0": still})
    study.check("2. Index: accuracy at angle 0", still, "<=", 0.25, {"its best angle": best})
    still = retrieval.sel({ANGLE: 0})
    fast = retrieval.sel({ANGLE: 2})
    study.check("2. Retrieval: accuracy at angle 0", still, ">=", 0.85, {"base angle 2": fast})
    study.check("2. Retrieval: accuracy at base angle 2", fast, "<=", 0.5, {"angle 0": still})


def trained_heads(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    figure, axes = report.panels(1, 2)
    for (name, run), ax in zip(runs.items(), axes, strict=True):
        (high, low) = KINDS[name]
        last = final(run)
        best = float(by_angle(last.accuracy).idxmax())
        end = last.isel(member=last[ANGLE].values == best).median("member", skipna=False)
        # At angle 0 any sharp head is symbolic, so these say little without their control.
        shuffled = {"shuffled": end[f"{high}_shuffled"] - end[f"{low}_shuffled"]}
        claim = f"3. {name.capitalize()} at its best angle: {high} - {low}"
        study.check(claim, end[high] - end[low], ">", 0, shuffled, role="context")

        member = int(last.member[last[ANGLE] == best][0])
        vectors = run.replay("queries_and_keys", [run.steps[-1]], [member]).isel(example=0)
        report.plot_queries_and_keys(vectors, run.examples.strata["answer_position"][0], ax)
        ax.set_title(f"{name}, base angle {best:g}")
    study.draw("queries-and-keys", figure)


def exclusion(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    """Every head at every evaluation. A focused one spreads over the equivalent of two keys."""
    heads = xr.concat(
        [course(run)[["positional", "symbolic", "entropy"]] for run in runs.values()], "task"
    )
    lower = np.minimum(heads.positional, heads.symbolic)
    keys = np.exp(heads.entropy)
    flat = {"nearly uniform heads": lower.where(keys >= 0.9 * tasks.Index().length).max()}
    claim = "3. The lower of a head's two scores, at its highest over focused heads"
    study.check(claim, lower.where(keys <= 2).max(), "<=", 0.5, flat)


def outer_and_middle(values: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """The means over the two outer quarters of the answer's positions, and over the other two."""
    quarter = 4 * values.answer_position // values.sizes["answer_position"]
    is_middle = quarter.isin([1, 2])
    outer, middle = (values.where(m).mean("answer_position") for m in (~is_middle, is_middle))
    return outer, middle


def answer_positions(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    figure, axes = report.panels(1, 2)
    for (name, edges), sign, ax in zip(EDGES.items(), (1, -1), axes, strict=True):
        small = study.train(name, SMALL | {f"sweep.{ANGLE}": edges}, seeds=6, label=f"{name}-edge")
        shape = "the U, outer - middle" if sign > 0 else "the inverted U, middle - outer"
        check = partial(study.check, condition="at the best of several angles")
        for run, size in [(small, ""), (runs[name], ", at 32 tokens")]:
            outer, middle = outer_and_middle(run.metrics.accuracy_by_answer_position)
            gap, untrained = trained_and_untrained(by_angle(sign * (outer - middle)).max(ANGLE))
            claim = f"4. {name.capitalize()}: {shape} quarters{size}"
            check(claim, gap, ">=", 0.03, untrained, expected=not size or name != "index")

        accuracy = final(small).accuracy_by_answer_position
        curves = {f"base angle {angle:g}": part for angle, part in accuracy.groupby(ANGLE)}
        report.plot_curves(curves, "answer_position", ax)
        ax.set(title=name, ylabel="accuracy")
    study.draw("answer-position", figure)


def attention_on_the_answer(
    task: jaxattn.Task, model: jaxattn.Model, factor: complex, seed: int
) -> xr.DataArray:
    """By the answer's position, after `factor` has scaled and turned the query in its plane."""
    params = flatten_dict(model.params, sep=".")
    batch = task.batch(seeded_key(seed), 4096)
    turn = np.array([[factor.real, factor.imag], [-factor.imag, factor.real]], np.float32)
    changed = model.with_params(unflatten_dict(params | {QUERY: params[QUERY] @ turn}, sep="."))
    rows = changed(batch, last=1).activations["layer_0.pattern"][:, 0, -1]
    at = np.asarray(batch.strata["answer_position"])
    peaks = xr.DataArray(np.asarray(rows)[np.arange(len(at)), at], {"answer_position": at})
    return peaks.groupby("answer_position").mean().rename("attention on the answer")


def peak_attention(study: Study) -> None:
    """The hand-built heads, with queries short enough that their attention is not saturated."""
    index = tasks.Index()
    retrieval = tasks.Retrieval()
    (figure, axes) = report.panels(1, 2)
    on_index = partial(attention_on_the_answer, index, seed=study.seed)
    full_turn = theory.index_head(index, 2 * np.pi / index.length)
    of_index = {
        "half a turn": on_index(theory.index_head(index), 0.001),
        "a full turn, which has no ends": on_index(full_turn, 0.004),
    }
    on_retrieval = partial(attention_on_the_answer, retrieval, seed=study.seed)
    still = theory.retrieval_head(retrieval)
    angle = 0.25 * np.pi / retrieval.length
    architecture = with_numbers(still.architecture, {"position.angles": (angle,)})
    turning = replace(still, architecture=architecture)
    to_middle = (retrieval.length + 1) / 2
    of_retrieval = {
        "turned to the middle": on_retrieval(turning, 0.1 * np.exp(-1j * angle * to_middle)),
        "angle 0": on_retrieval(still, 0.1),
        "not turned": on_retrieval(turning, 0.1),
    }
    turned = "for a hand-built Retrieval head that is turned to the middle"
    cases = [
        ("Index", of_index, "outer / middle", 1, None),
        ("Retrieval", of_retrieval, "middle / outer", -1, turned),
    ]
    for (name, curves, shape, power, condition), ax in zip(cases, axes, strict=True):
        ratios = {k: np.divide(*outer_and_middle(curve)) ** power for k, curve in curves.items()}
        claim = f"4. Hand-built {name} head: attention on the answer, {shape} quarters"
        study.check(claim, ratios.pop(next(iter(curves))), ">=", 1.1, ratios, condition=condition)
        report.plot_curves(curves, "answer_position", ax)
        ax.set_title(f"hand-built {name} head")
    study.draw("peak-attention", figure)


def two_planes(study: Study, runs: dict[str, jaxattn.Run]) -> None:
    def split(accuracy: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
        is_single = accuracy[ANGLE].notnull().values
        return accuracy.isel(member=is_single), accuracy.isel(member=~is_single)

    def lead(accuracy: xr.DataArray) -> tuple[xr.DataArray, Figures]:
        single, double = split(accuracy)
        gain = double.median("member", skipna=False) - by_angle(single).max(ANGLE)
        return trained_and_untrained(gain)

    claim = "5. Partial induction: two planes - the best single plane"
    brief = study.train("partial-induction", {}, seeds=SEEDS).metrics.accuracy
    gain, untrained = lead(brief)
    # A lead after 1,500 steps shows that a second plane helps, and not that it is needed.
    study.check(claim, gain, ">=", 0.1, untrained, role="context")
    longer = {"train.steps": 6000, "evaluate.probes": []}
    run = study.train("partial-induction", longer, seeds=SEEDS, label="partial-induction-longer")
    gain, untrained = lead(run.metrics.accuracy)
    study.check(f"{claim}, at convergence", gain, ">=", 0.1, untrained, expected=False)
    doubled = run.replay("accuracy", [0, run.steps[-1]], overrides={"task.extra_tokens": 32})
    gain, untrained = lead(doubled.accuracy)
    study.check(f"{claim}, at 64 tokens", gain, ">=", 0.1, untrained, expected=False)
    for length, results in [(64, doubled), (32, run.metrics)]:
        single, double = split(results.accuracy.isel(step=-1))
        claim = f"5. Partial induction at convergence, {length} tokens: one plane"
        study.report(claim, by_angle(single), {"two planes": double.median()})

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
        withheld = {}
        masked = {}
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
