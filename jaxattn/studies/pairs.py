"""Does a lookup table live in attention or in the MLP? After Shin and Matzinger (2501.11765)."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr

import jaxattn
from jaxattn import report, tasks, theory
from jaxattn.probes.pairs import SOLUTIONS, Solution
from jaxattn.runtime.randomness import seeded_key
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study, trained_and_untrained

SEEDS = 3
USES = "model.attends_to"
VARIANTS = ["anything", "positions", "categories"]
WIDTHS = [8, 32]  # Below and above the 16 pairs.
ADAMW = {"train.optimizer": "adamw", "train.learning_rate": 2e-2, "train.schedule": "cosine"}
FREED_BY = {"neither": (False, "none"), "softmax": (True, "none"), "LayerNorm": (False, "layer")}


def conduct(study: Study) -> None:
    exact_solutions(study.on(Finding.EXACT_SOLUTIONS))
    equivalence(study.on(Finding.EXACT_SOLUTIONS))
    stalled_descent(study.on(Finding.STALLING))
    shared = {"task.table_seed": study.seed, "train.group_size": SEEDS}
    from_the_origin(study.on(Finding.STALLING), shared | {"evaluate.probes": []})

    run = study.train("pairs", shared, seeds=SEEDS)
    study = study.on(Finding.UNCONSTRAINED)
    loss = medians(run.metrics.loss)
    for variant in VARIANTS:
        final, untrained = trained_and_untrained(loss.sel({USES: variant}))
        claim = f"3. Attention may use {variant}: loss"
        study.check(claim, final, "<=", 0.01, untrained, role="premise")
    study.report("4. Loss after 50 iterations, as in the paper", ranked(loss.sel(step=50)))
    check_ranking(study, "the paper's layer", [loss.isel(step=-1)], expected=False)
    learned_solutions(study, run, tasks.CategoryPairs(table_seed=study.seed))
    other_recipes(study, shared | {"evaluate.probes": []}, run)


def check_ranking(study: Study, recipes: str, losses: list[xr.DataArray], **options: Any) -> None:
    """The median, over recipes, of the unconstrained model's loss over the best other's."""

    def ratio(variant: str) -> float:
        each = [one.sel({USES: variant}) / one.drop_sel({USES: variant}).min() for one in losses]
        return float(np.median(each))

    claim = f"4. Final loss, unconstrained / the best constrained: {recipes}"
    study.check(
        claim, ratio("anything"), "<", 1, {"categories only": ratio("categories")}, **options
    )


def medians(values: xr.DataArray) -> xr.DataArray:
    """Over seeds. A member that diverged counts as the worst."""
    return values.fillna(np.inf).groupby(USES).median("member")


def ranked(loss: xr.DataArray) -> dict[str, float]:
    return loss.to_series().sort_values().to_dict()


def exact_solutions(study: Study) -> None:
    draws = np.random.default_rng(study.seed)
    errors = []
    for categories, length, seed in draws.integers(2, [9, 13, 10**6], (6, 3)):
        task = tasks.CategoryPairs(categories=categories, length=length, table_seed=seed)

        def error(key: jax.Array, task: tasks.CategoryPairs = task) -> dict[str, jax.Array]:
            examples = task.batch(key, 1024)
            outputs = {name: theory.pair_solution(task, name)(examples) for name in SOLUTIONS}
            answers = {str(name): one.logits[:, 1:, 0] for name, one in outputs.items()}
            answers["mean"] = examples.answer.mean()
            return {name: abs(one - examples.answer).max() for name, one in answers.items()}

        errors.append(jax.jit(error)(seeded_key(seed)))
    worst = {name: np.max([one[name] for one in errors]) for name in errors[0]}
    for name in SOLUTIONS:
        claim = f"1. Table in {name}: worst error over 6 tables"
        study.check(claim, worst[name], "<=", 1e-4, {"answering with the mean": worst["mean"]})


def equivalence(study: Study) -> None:
    """Two solutions' attention computes one bilinear form, even of mixtures of categories."""
    task = tasks.CategoryPairs(table_seed=study.seed)
    mixtures = np.random.default_rng(study.seed).dirichlet(
        np.ones(task.categories), (64, task.length)
    )
    positions = np.broadcast_to(np.eye(task.length), (64, task.length, task.length))
    inputs = np.concatenate([mixtures, positions], axis=-1, dtype=np.float32)

    def added_to_own_features(held_in: Solution) -> jax.Array:
        model = theory.pair_solution(task, held_in).with_edits(jaxattn.Edit("embedding", inputs))
        output = model(np.zeros((64, task.length, 2), int)).activations["layer_0.attention_output"]
        return jnp.sum(output * inputs, axis=-1)

    gaps = {
        k: abs(added_to_own_features(k) - added_to_own_features("value")).max() for k in SOLUTIONS
    }
    claim = "1. On mixed categories, what attention adds: query_key's difference from value's"
    study.check(claim, gaps["query_key"], "<=", 1e-6, {"mlp's": gaps["mlp"]})


def descended(loss: Callable, start: Any, rate: float, steps: int) -> jax.Array:
    def step(_: int, point: Any) -> Any:
        return optax.tree.add_scale(point, -rate, jax.grad(loss)(point))

    return loss(jax.lax.fori_loop(0, steps, step, start))


def at_stationary_points(key: jax.Array) -> dict[str, dict[str, jax.Array]]:
    target, noise = jax.random.normal(key, (2, 3, 3))
    loss = partial(theory.reduced_loss, target=target)
    results = {}
    spread = 3 * target.var(axis=1).mean()  # |Ac|^2 / N

    def with_softmax(point: tuple) -> jax.Array:
        return loss((jax.nn.softmax(point[0]), point[1]))

    for name, point in theory.stationary_points(target, positions=4).items():
        nudged = point[0], point[1] + 1e-3 * noise
        results[name] = {
            "gradient": optax.tree.norm(jax.grad(loss)(point)),
            "softmax gradient": optax.tree.norm(jax.grad(with_softmax)(point)),
            "loss": loss(point),
            "solved": loss((jax.nn.one_hot(3, 4), target)),
            "change": abs(descended(loss, point, 0.01, 500) / loss(point) - 1),
            "softmax change": abs(
                descended(with_softmax, point, 0.01, 500) / with_softmax(point) - 1
            ),
            "softmax": descended(with_softmax, nudged, 0.1, 5000) / spread,
            "nudged": descended(loss, nudged, 0.1, 5000) / spread,
        }
    return results


def stalled_descent(study: Study) -> None:
    keys = jax.random.split(seeded_key(study.seed), 20)
    for name, found in jax.jit(jax.vmap(at_stationary_points))(keys).items():
        point = f"2. Point {name}, worst of 20 tables"
        worst = jax.tree.map(jnp.max, found)
        premise = partial(study.check, role="premise")
        control = {"with a softmax": worst["softmax gradient"]}
        premise(f"{point}: gradient", worst["gradient"], "<=", 1e-5, control)
        premise(
            f"{point}: loss", found["loss"].min(), ">", 0, {"a solution": found["solved"].min()}
        )
        control = {"with a softmax": worst["softmax change"]}
        premise(f"{point}: relative change in 500 steps", worst["change"], "<=", 0.01, control)
        control = {"without, from the same noisy start": worst["nudged"]}
        study.check(
            f"{point}: share of loss left with softmax", worst["softmax"], "<=", 0.01, control
        )


def from_the_origin(study: Study, shared: dict[str, Any]) -> None:
    """Train the whole layer from W = v = 0, where each one's gradient needs the other."""
    at_origin = shared | ADAMW | {"model.init_std": 0, USES: "anything"}
    losses = {}
    for name, (softmax, norm) in FREED_BY.items():
        changes = at_origin | {"model.softmax": softmax, "model.norm": norm}
        run = study.train("pairs", changes, seeds=SEEDS, label=f"origin-{name}")
        losses[name] = run.metrics.loss.isel(step=-1).median(skipna=False)
    for name in ("softmax", "LayerNorm"):
        claim = f"2. The layer, trained from the origin with {name}: loss"
        control = {"with neither": losses["neither"]}
        study.check(claim, losses[name], "<=", 0.01, control, expected=name == "softmax")


def learned_solutions(study: Study, run: jaxattn.Run, task: tasks.CategoryPairs) -> None:
    models = {f"table in {name}": theory.pair_solution(task, name) for name in SOLUTIONS}
    figure, axes = report.panels(1, 3)
    for variant, ax in zip(VARIANTS, axes, strict=True):
        own = run.metrics.isel(member=run.metrics[USES] == variant)
        final = own.isel(step=-1).median("member")
        claim = f"4. Attention may use {variant}"
        study.report(f"{claim}: resemblance", final.resemblance)
        for name in ("block_norm", "block_ablation_loss"):
            study.report(f"{claim}: {name.replace('_', ' ')}", final[name])
        report.plot_curves({s: own.resemblance.sel(solution=s) for s in SOLUTIONS}, "step", ax)
        ax.set(title=f"attention may use {variant}", xscale="log", ylim=(0, 1.02))
        models[f"trained: {variant}"] = run.model(run.steps[-1], int(own.member[0]))
    study.draw("resemblance", figure)

    figure, axes = report.panels(4, 3)
    for index, (title, model) in enumerate(models.items()):
        assert isinstance(model.architecture, jaxattn.PairBlock)
        query_key = model.params["query_key"] * model.architecture.allowed(model.signature)
        drawn = [("W", query_key, ("key", "query")), ("v", model.params["value"], ("out", "in"))]
        for row, (name, matrix, dims) in enumerate(drawn):
            ax = axes[2 * row + index // 3, index % 3]
            reach = float(jnp.abs(matrix).max())
            labelled = xr.DataArray(matrix, dict.fromkeys(dims, task.vocabulary), name=name)
            report.plot_map(labelled, (-reach, reach), ax)
            ax.set_title(f"{name}, {title}")
    study.draw("weights", figure)


def other_recipes(study: Study, shared: dict[str, Any], main: jaxattn.Run) -> None:
    figure, axes = report.panels(2, 5)
    recipes = [*itertools.product(WIDTHS[1:], (False, True), ("layer", "none"))]
    recipes.append((WIDTHS[0], False, "layer"))
    finals: dict[bool, list[xr.DataArray]] = {False: [], True: []}
    for (optimizer, changes), row in zip({"L-BFGS": {}, "AdamW": ADAMW}.items(), axes, strict=True):
        for (width, softmax, norm), ax in zip(recipes, row, strict=True):
            model = {"model.mlp_width": width, "model.softmax": softmax, "model.norm": norm}
            title = f"{optimizer}, width {width}, {'' if softmax else 'no '}softmax, norm {norm}"
            label = title.lower().replace(", ", "_").replace(" ", "-")
            run = main
            if ax is not axes[0, 0]:
                run = study.train("pairs", shared | changes | model, seeds=SEEDS, label=label)
            loss = run.metrics.loss
            finals[softmax].append(medians(loss.isel(step=-1)))
            study.report(f"4. Final loss: {title}", ranked(finals[softmax][-1]))
            report.plot_curves({v: loss[loss[USES] == v] for v in VARIANTS}, "step", ax)
            ax.set(xscale="log", yscale="log", ylim=(1e-13, 3))
            ax.set_title(title, fontsize="medium")
    study.draw("loss-by-variant", figure)
    check_ranking(study, "six recipes without a softmax", finals[False], expected=False)
    check_ranking(study, "four recipes with one", finals[True], condition="with a softmax")
