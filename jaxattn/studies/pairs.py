"""Does a lookup table live in attention or in the MLP? After Shin and Matzinger (2501.11765)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from matplotlib.axes import Axes

import jaxattn
from jaxattn import report, tasks, theory
from jaxattn.probes.pairs import SOLUTIONS, Solution
from jaxattn.runtime.randomness import seeded_key
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study, trained_and_untrained

SEEDS = 3
USES = "model.attends_to"
VARIANTS = ["anything", "positions", "categories"]
# The paper's layer comes first. The last one's MLP has fewer units than there are pairs.
LAYERS: list[dict[str, Any]] = [
    {"model.mlp_width": 32, "model.softmax": False, "model.norm": "layer"},
    {"model.mlp_width": 32, "model.softmax": False, "model.norm": "none"},
    {"model.mlp_width": 32, "model.softmax": True, "model.norm": "layer"},
    {"model.mlp_width": 32, "model.softmax": True, "model.norm": "none"},
    {"model.mlp_width": 8, "model.softmax": False, "model.norm": "layer"},
]
ADAMW = {"train.optimizer": "adamw", "train.learning_rate": 2e-2, "train.schedule": "cosine"}
FREED_BY: dict[str, dict[str, Any]] = {
    "neither": {"model.softmax": False, "model.norm": "none"},
    "softmax": {"model.softmax": True, "model.norm": "none"},
    "LayerNorm": {"model.softmax": False, "model.norm": "layer"},
}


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
    check_ranking(study, "the paper's layer", [loss.isel(step=-1)])
    learned_solutions(study, run)
    weights(study, run)
    other_recipes(study, shared | {"evaluate.probes": []}, run)


def check_ranking(study: Study, recipes: str, losses: list[xr.DataArray], **options: Any) -> None:
    """Check the median, over recipes, of the unconstrained model's loss over the best other's."""

    def ratio(variant: str) -> float:
        ratios = []
        for loss in losses:
            best_other = loss.drop_sel({USES: variant}).min()
            ratios.append(loss.sel({USES: variant}) / best_other)
        return float(np.median(ratios))

    claim = f"4. Final loss, unconstrained / the best constrained: {recipes}"
    control = {"categories only": ratio("categories")}
    study.check(claim, ratio("anything"), "<", 1, control, **options)


def medians(values: xr.DataArray) -> xr.DataArray:
    """Take each variant's median over seeds. A member that diverged counts as the worst."""
    return values.fillna(np.inf).groupby(USES).median("member")


def ranked(loss: xr.DataArray) -> dict[str, float]:
    return loss.to_series().sort_values().to_dict()


def largest_errors(task: tasks.CategoryPairs, key: jax.Array) -> dict[str, jax.Array]:
    """Return the largest error of each hand-built solution, and of answering with the mean."""
    examples = task.batch(key, 1024)
    answers = {"mean": examples.answer.mean()}
    for name in SOLUTIONS:
        model = theory.pair_solution(task, name)
        answers[name] = model(examples).logits[:, 1:, 0]
    return {name: abs(answer - examples.answer).max() for name, answer in answers.items()}


def exact_solutions(study: Study) -> None:
    draws = np.random.default_rng(study.seed)
    by_table = []
    for categories, length, seed in draws.integers(low=2, high=[9, 13, 10**6], size=(6, 3)):
        task = tasks.CategoryPairs(categories=categories, length=length, table_seed=seed)
        by_table.append(jax.jit(partial(largest_errors, task))(seeded_key(seed)))
    worst = {name: np.max([errors[name] for errors in by_table]) for name in by_table[0]}
    for name in SOLUTIONS:
        claim = f"1. Table in {name}: worst error over 6 tables"
        study.check(claim, worst[name], "<=", 1e-4, {"answering with the mean": worst["mean"]})


def equivalence(study: Study) -> None:
    """Two solutions' attention computes one bilinear form, even of mixtures of categories."""
    task = tasks.CategoryPairs(table_seed=study.seed)
    shape = (64, task.length)
    mixtures = np.random.default_rng(study.seed).dirichlet(np.ones(task.categories), shape)
    positions = np.broadcast_to(np.eye(task.length), (*shape, task.length))
    inputs = np.concatenate([mixtures, positions], axis=-1, dtype=np.float32)
    unread_tokens = np.zeros((*shape, 2), int)

    def added_to_own_features(held_in: Solution) -> jax.Array:
        model = theory.pair_solution(task, held_in).with_edits(jaxattn.Edit("embedding", inputs))
        output = model(unread_tokens).activations["layer_0.attention_output"]
        return jnp.sum(output * inputs, axis=-1)

    by_value = added_to_own_features("value")
    gap = abs(added_to_own_features("query_key") - by_value).max()
    control = {"mlp's": abs(added_to_own_features("mlp") - by_value).max()}
    claim = "1. On mixed categories, what attention adds: query_key's difference from value's"
    study.check(claim, gap, "<=", 1e-6, control)


def descended(loss: Callable, start: Any, rate: float, steps: int) -> jax.Array:
    """Return the loss after some steps of gradient descent."""

    def step(_: int, point: Any) -> Any:
        return optax.tree.add_scale(point, -rate, jax.grad(loss)(point))

    return loss(jax.lax.fori_loop(0, steps, step, start))


def relative_change(loss: Callable, point: Any) -> jax.Array:
    return abs(descended(loss, point, rate=0.01, steps=500) / loss(point) - 1)


def at_stationary_points(key: jax.Array) -> dict[str, dict[str, jax.Array]]:
    target, noise = jax.random.normal(key, (2, 3, 3))
    loss = partial(theory.reduced_loss, target=target)
    spread = 3 * target.var(axis=1).mean()  # |Ac|^2 / N

    def with_softmax(point: tuple) -> jax.Array:
        logits, values = point
        return loss((jax.nn.softmax(logits), values))

    results = {}
    for name, point in theory.stationary_points(target, positions=4).items():
        attention, values = point
        nudged = (attention, values + 1e-3 * noise)
        results[name] = {
            "gradient": optax.tree.norm(jax.grad(loss)(point)),
            "softmax gradient": optax.tree.norm(jax.grad(with_softmax)(point)),
            "loss": loss(point),
            "solved": loss((jax.nn.one_hot(3, 4), target)),
            "change": relative_change(loss, point),
            "softmax change": relative_change(with_softmax, point),
            "softmax": descended(with_softmax, nudged, rate=0.1, steps=5000) / spread,
            "nudged": descended(loss, nudged, rate=0.1, steps=5000) / spread,
        }
    return results


def stalled_descent(study: Study) -> None:
    keys = jax.random.split(seeded_key(study.seed), 20)
    by_point = jax.jit(jax.vmap(at_stationary_points))(keys)
    premise = partial(study.check, role="premise")
    for name, by_table in by_point.items():
        point = f"2. Point {name}, worst of 20 tables"
        worst = jax.tree.map(jnp.max, by_table)
        control = {"with a softmax": worst["softmax gradient"]}
        premise(f"{point}: gradient", worst["gradient"], "<=", 1e-5, control)
        control = {"a solution": by_table["solved"].min()}
        premise(f"{point}: loss", by_table["loss"].min(), ">", 0, control)
        control = {"with a softmax": worst["softmax change"]}
        premise(f"{point}: relative change in 500 steps", worst["change"], "<=", 0.01, control)
        claim = f"{point}: share of loss left with softmax"
        control = {"without, from the same noisy start": worst["nudged"]}
        study.check(claim, worst["softmax"], "<=", 0.01, control)


def from_the_origin(study: Study, shared: dict[str, Any]) -> None:
    """Train the whole layer from W = v = 0, where each one's gradient needs the other."""
    at_origin = shared | ADAMW | {"model.init_std": 0, USES: "anything"}
    losses = {}
    for name, layer in FREED_BY.items():
        run = study.train("pairs", at_origin | layer, seeds=SEEDS, label=f"origin-{name}")
        losses[name] = run.metrics.loss.isel(step=-1).median(skipna=False)
    for name in ("softmax", "LayerNorm"):
        claim = f"2. The layer, trained from the origin with {name}: loss"
        control = {"with neither": losses["neither"]}
        study.check(claim, losses[name], "<=", 0.01, control)


def metrics_of(run: jaxattn.Run, variant: str) -> xr.Dataset:
    return run.metrics.isel(member=run.metrics[USES] == variant)


def learned_solutions(study: Study, run: jaxattn.Run) -> None:
    figure, axes = report.panels(1, 3)
    for variant, ax in zip(VARIANTS, axes, strict=True):
        metrics = metrics_of(run, variant)
        final = metrics.isel(step=-1).median("member")
        claim = f"4. Attention may use {variant}"
        study.report(f"{claim}: resemblance", final.resemblance)
        study.report(f"{claim}: block norm", final.block_norm)
        study.report(f"{claim}: block ablation loss", final.block_ablation_loss)
        curves = {str(name): metrics.resemblance.sel(solution=name) for name in SOLUTIONS}
        report.plot_curves(curves, "step", ax)
        ax.set(title=f"attention may use {variant}", xscale="log", ylim=(0, 1.02))
    study.draw("resemblance", figure)


def weights(study: Study, run: jaxattn.Run) -> None:
    """Draw the matrices of the hand-built solutions, above those of each variant's first seed."""
    task = tasks.CategoryPairs(table_seed=study.seed)
    models = {f"table in {name}": theory.pair_solution(task, name) for name in SOLUTIONS}
    for variant in VARIANTS:
        member = int(metrics_of(run, variant).member[0])
        models[f"trained: {variant}"] = run.model(run.steps[-1], member)

    def draw(ax: Axes, matrix: jax.Array, name: str, dims: list[str], title: str) -> None:
        largest = float(jnp.abs(matrix).max())
        labelled = xr.DataArray(matrix, dict.fromkeys(dims, task.vocabulary), name=name)
        report.plot_map(labelled, (-largest, largest), ax)
        ax.set_title(f"{name}, {title}")

    figure, axes = report.panels(4, 3)
    for index, (title, model) in enumerate(models.items()):
        assert isinstance(model.architecture, jaxattn.PairBlock)
        row, column = divmod(index, 3)
        query_key = model.params["query_key"] * model.architecture.allowed(model.signature)
        draw(axes[row, column], query_key, "W", ["key", "query"], title)
        draw(axes[row + 2, column], model.params["value"], "v", ["out", "in"], title)
    study.draw("weights", figure)


def describe_layer(layer: dict[str, Any]) -> str:
    softmax = "softmax" if layer["model.softmax"] else "no softmax"
    return f"width {layer['model.mlp_width']}, {softmax}, norm {layer['model.norm']}"


def other_recipes(study: Study, shared: dict[str, Any], papers: jaxattn.Run) -> None:
    """Rank the variants under each optimiser and layer. `papers` is the run of the first pair."""
    optimizers = {"L-BFGS": {}, "AdamW": ADAMW}
    with_softmax = []
    without_softmax = []
    figure, axes = report.panels(len(optimizers), len(LAYERS))
    for (optimizer, changes), row in zip(optimizers.items(), axes, strict=True):
        for layer, ax in zip(LAYERS, row, strict=True):
            title = f"{optimizer}, {describe_layer(layer)}"
            if optimizer == "L-BFGS" and layer == LAYERS[0]:
                run = papers
            else:
                label = title.lower().replace(", ", "_").replace(" ", "-")
                run = study.train("pairs", shared | changes | layer, seeds=SEEDS, label=label)
            loss = run.metrics.loss
            final = medians(loss.isel(step=-1))
            if layer["model.softmax"]:
                with_softmax.append(final)
            else:
                without_softmax.append(final)
            study.report(f"4. Final loss: {title}", ranked(final))
            curves = {variant: loss[loss[USES] == variant] for variant in VARIANTS}
            report.plot_curves(curves, "step", ax)
            ax.set(xscale="log", yscale="log", ylim=(1e-13, 3))
            ax.set_title(title, fontsize="medium")
    study.draw("loss-by-variant", figure)
    check_ranking(study, "six recipes without a softmax", without_softmax)
    check_ranking(study, "four recipes with one", with_softmax, condition="with a softmax")
