"""Steering, the built-in penalties and curricula: what they do, when, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from support import assert_same_bits, assert_same_run

import jaxattn
from jaxattn import InputError, probes
from jaxattn.runs.train import plan
from jaxattn.training.penalties import Entropy, Positional, Symbolic
from jaxattn.training.steering import Ablation, Bias, Clamp, steered
from jaxattn.training.step.batches import signature_of, training_batch

TASK = jaxattn.tasks.Recall(pairs=3, items=5, labels=4)
PLAIN = {
    "task": TASK.to_dict(),
    "model": {"layers": 2, "heads": 2, "width": 8},
    "train": {"steps": 12, "batch": 8, "learning_rate": 0.02, "schedule": "constant"},
    "evaluate": {"examples": 32, "every": 2, "probes": []},
    "train.warmup_steps": 0,
}
STEERING = [
    {"name": "bias", "heads": [[0, 0]], "offset": 1, "strength": 3, "start": 2, "stop": 6},
    {"name": "freeze", "heads": [[1, 1]], "start": 4, "stop": 8},
    {"name": "clamp", "heads": [[1, 0]], "role": "target", "start": 6, "stop": 10},
    {"name": "ablate", "heads": [[0, 0]], "start": 8, "stop": 10},
]
STAGES = [{"task": {"pairs": 2}, "start": 2, "stop": 4}, {"task": {"pairs": 4}, "stop": 7}]
DOSED = [f"train.steering.{at}.strength" for at in range(4)] + ["train.penalties.0.weight"]
DOSED += [f"train.curriculum.{at}.strength" for at in range(2)]
EVERYTHING = {
    "train.steering": STEERING,
    "train.curriculum": STAGES,
    "train.penalties": [{"name": "entropy", "start": 3, "stop": 5}],
    "train.group_size": 2,
    "checkpoint.every": 4,
    "sweep": [{key: [dose] for key in DOSED} for dose in (0, 1)],
}


def train(out, changes=None):
    return jaxattn.train(PLAIN, changes, out, progress=False)


@pytest.fixture(scope="module")
def doses(tmp_path_factory):
    return train(tmp_path_factory.mktemp("steering") / "run", EVERYTHING)


@pytest.fixture(scope="module")
def model():
    architecture = jaxattn.Transformer(**PLAIN["model"])
    return jax.jit(
        lambda: jaxattn.Model.init(architecture, signature_of(TASK), jax.random.key(0))
    )()


@pytest.fixture(scope="module")
def batch():
    return jax.jit(lambda: TASK.batch(jax.random.key(0), 6))()


def seen(model, batch, *steering, step=0):
    return jax.device_get(jax.jit(steered(model, steering, TASK, step))(batch).activations)


def test_each_kind_changes_its_own_heads_as_its_formula_says(model, batch):
    plain, head = seen(model, batch), {"heads": [[0, 1]]}
    biased = seen(model, batch, Bias(**head, offset=2, strength=3))
    added = biased["layer_0.logits"] - plain["layer_0.logits"]
    np.testing.assert_allclose(added[0], [np.zeros((7, 7)), 3 * np.eye(7, k=-2)], atol=1e-6)

    halved = seen(model, batch, Ablation(**head, strength=0.5))["layer_0.head_output"]
    np.testing.assert_allclose(halved, plain["layer_0.head_output"] * [[1], [0.5]], atol=1e-7)

    expected = plain["layer_0.pattern"].copy()
    for row, tokens in zip(expected[:, 1], np.asarray(batch.tokens), strict=True):
        target = list(tokens).index(tokens[-1]) + 1
        row[target:] = 0.75 * row[target:] + 0.25 * np.eye(7)[target]
    clamp = Clamp(**head, role="target", strength=0.25)
    np.testing.assert_allclose(seen(model, batch, clamp)["layer_0.pattern"], expected, atol=1e-6)
    expected[:, :, :-1] = plain["layer_0.pattern"][:, :, :-1]
    at_the_query = seen(model, batch.tokens, clamp.model_copy(update={"at": "query"}))
    np.testing.assert_allclose(at_the_query["layer_0.pattern"], expected, atol=1e-6)


def test_a_steered_head_is_scored_on_its_own_attention(model, batch):
    def scores(*steering, **settings):
        probe = probes.Scores(shuffles=0, temperature=0.1, **settings)
        return jaxattn.as_dataset(
            jax.jit(lambda: probe(steered(model, steering, TASK, 0), TASK, batch))()
        )

    clamp = Clamp(heads=[[0, 0]], offset=1)
    plain, clamped = scores(), scores(clamp)
    xr.testing.assert_allclose(clamped.sel(layer=0), plain.sel(layer=0), atol=1e-6)
    assert abs(clamped - plain).symbolic.sel(layer=1).max() > 1e-3
    with pytest.raises(InputError, match="own attention from its steering"):
        scores(clamp, level="input")


@pytest.mark.slow
def test_a_strength_of_0_gives_the_weights_of_a_run_without_it(doses, tmp_path):
    control = train(tmp_path, {"train.group_size": 2})
    close = lambda *two: np.testing.assert_allclose(*two, atol=2e-6)  # noqa: E731
    jax.tree.map(close, doses.params(12, 0), control.params(12))
    assert_same_bits(doses.params(2, 0), doses.params(2, 1))
    assert doses.training_log.train_loss.sel(step=3).std() > 0


@pytest.mark.slow
def test_each_step_trains_on_its_stage_under_its_steering(doses):
    config = jaxattn.Config(**doses.member_settings(1)).filled()
    for step, pairs in {2: 3, 3: 2, 4: 2, 5: 4, 7: 4, 8: 3, 9: 3, 11: 3}.items():
        own = config.model_copy(update={"task": TASK.model_copy(update={"pairs": pairs})})
        model = doses.model(step - 1, 1)
        assert (model.steering is not None) == (2 <= step - 1 < 10)

        def loss(model=model, own=own, step=step):
            batch = training_batch(own, step)
            logits = model(batch).logits[:, -1:]
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch.answer).mean()

        logged = doses.training_log.train_loss.sel(member=1, step=step)
        assert logged == pytest.approx(float(jax.jit(loss)()), 1e-5)


@pytest.mark.slow
def test_a_frozen_head_stays_from_start_to_stop_and_no_longer(doses):
    def moved(start, stop):
        old, new = (doses.params(at, 1)["layer_1"]["attention"] for at in (start, stop))
        changes = jax.tree.map(np.not_equal, old, new)
        parts = [changes[part]["kernel"].T for part in ("query", "key", "value")]
        return np.hstack([*parts, changes["output"]["kernel"]]).reshape(2, -1).any(1).tolist()

    assert [moved(3, 4), moved(4, 8), moved(8, 9)] == [[True, True], [True, False], [True, True]]


@pytest.mark.slow
def test_evaluation_and_replay_are_steered_while_it_is_in_force(doses):
    steps = [0, 2, 6, 8, 10]
    recorded = doses.metrics.loss.sel(step=steps)
    xr.testing.assert_allclose(doses.replay("accuracy", steps).loss, recorded)
    alone = doses.replay("accuracy", steps, overrides={"train.steering": []}).loss
    differs = (abs(alone - recorded) > 1e-5).values.tolist()
    assert differs == [[False] * 5, [False, True, True, True, False]]


@pytest.mark.bits
def test_resuming_and_forking_honour_all_three(doses, tmp_path):
    train(tmp_path / "run", EVERYTHING | {"train.steps": 10})
    assert_same_run(train(tmp_path / "run", EVERYTHING), doses, [5, 11, 12])
    fork = doses.fork(3, out=tmp_path / "fork", progress=False)
    assert_same_bits(fork.params(12, 1), doses.params(12, 1))
    assert fork.phases()[1].interventions[0].start == 3
    with pytest.raises(InputError, match="stops at step 2, and the fork begins at 3"):
        doses.fork(
            3, {"train.steering": [STEERING[3] | {"start": 0, "stop": 2}]}, out=tmp_path / "x"
        )


@pytest.mark.slow
def test_timelines_figures_and_the_table_say_when_each_acts(doses, command):
    control, dosed = doses.phases()
    assert control.interventions == []
    assert [(one.name, one.start, one.end) for one in dosed.interventions] == [
        ("bias L0H0 to offset 1", 2, 6),
        ("freeze L1H1", 4, 8),
        ("clamp L1H0 to target", 6, 10),
        ("ablate L0H0", 8, 10),
        ("entropy penalty", 3, 5),
        ("stage: pairs 2", 2, 4),
        ("stage: pairs 4", 4, 7),
    ]
    (ax,) = jaxattn.report.plot_behaviour(doses.metrics, dosed).axes
    bars = {line.get_label(): list(line.get_xdata()) for line in ax.lines}
    assert bars["freeze L1H1"] == [4, 8] and bars["stage: pairs 4"] == [4, 7]
    printed = command("phases", doses.path)[1]
    assert "clamp L1H0 to target" in printed and "the weights alone" in printed


@pytest.mark.slow
def test_penalties_are_the_scores_and_the_entropy_of_their_heads(model, batch):
    @jax.jit
    def value(params):
        own, heads = model.with_params(params), {"heads": [[0, 1], [1, 0]]}
        each = Symbolic(**heads), Positional(examples=4), Entropy(**heads)
        return jnp.stack([one.value(own, own(batch).activations, batch, 1) for one in each])

    def lean(examples):
        scores = jax.jit(lambda: probes.Scores(temperature=0.1, shuffles=0).of(model, examples))()
        return np.asarray(scores["positional"].values - scores["symbolic"].values)

    found = seen(model, batch)
    patterns = np.stack([found["layer_0.pattern"][:, 1], found["layer_1.pattern"][:, 0]])
    entropy = jax.scipy.special.entr(patterns).sum(-1).mean()
    expected = [lean(batch)[[0, 1], [1, 0]].mean(), -lean(batch[:4]).mean(), entropy]
    np.testing.assert_allclose(value(model.params), expected, atol=1e-5)
    saturated = jax.tree.map(lambda array: 30 * array, model.params)
    gradients = jax.jit(jax.grad(lambda params: value(params).sum()))(saturated)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


@pytest.mark.slow
@pytest.mark.parametrize("task", [TASK, jaxattn.tasks.Copy()], ids=["recall", "padded"])
def test_a_score_penalty_moves_the_scores_its_way(task, tmp_path):
    changes = {"task": task, "train.steps": 60, "train.penalties": ["symbolic"]}
    changes |= {"sweep.train.penalties.0.weight": [-3, 0, 3], "train.group_size": 3}
    run = jaxattn.train({k: v for k, v in PLAIN.items() if k != "task"}, changes, tmp_path)
    against, control, toward = run.training_log.penalty_symbolic.sel(step=60).values
    assert against > control + 0.1 and toward < control - 0.1


def test_the_score_gradient_is_that_of_finite_differences():
    from jaxattn.probes.head_scores.swaps import swap_scores

    logits, attention, change = np.float32(np.random.default_rng(0).normal(size=(3, 4, 4)))

    def score(at):
        return jnp.stack(
            swap_scores(jnp.asarray(logits + at * change), jnp.asarray(attention[0]), 1.0)
        )

    np.testing.assert_allclose(
        jax.jacrev(score)(0.0), (score(0.01) - score(-0.01)) / 0.02, atol=1e-3
    )


def bias(**changes):
    return {"name": "bias", "heads": [[0, 0]], "offset": 1} | changes


@pytest.mark.parametrize(
    ("key", "items", "message"),
    [
        (
            "steering",
            [bias(stop=5), bias(name="clamp", start=4)],
            r"overlap on head \[0, 0\] from step 4",
        ),
        ("steering", [bias(start=5, stop=5)], "must come after start"),
        ("steering", [bias(start=12)], "starts at step 12, and the run ends at 12"),
        ("steering", [bias(heads=[])], "heads: .*at least 1"),
        ("steering", [bias(heads=[[2, 0]])], r"steering.0: there is no head \[2, 0\]"),
        ("steering", [bias(offset=7)], "no query of layer 0 sees a key at offset 7"),
        ("steering", [bias(offset=-1)], "sees a key at offset -1"),
        ("steering", [bias(offset=None, role="query", at="match")], "at match sees the role query"),
        ("steering", [bias(offset=None, role="targt")], "no role 'targt'. Did you mean 'target'"),
        ("steering", [bias(role="target")], "either an offset or a role"),
        ("steering", [bias(name="clamp", strength=2)], "strength: .*less than or equal to 1"),
        ("penalties", [{"name": "symbolic", "heads": [[0, 2]]}], r"no head \[0, 2\]"),
        ("curriculum", [STAGES[0], STAGES[1] | {"start": 3}], "stages 0 and 1 .* overlap"),
        ("curriculum", [STAGES[0], STAGES[1] | {"stop": 4}], "stage 1 .* is empty"),
        ("curriculum", [STAGES[0] | {"task": {}}], "needs the task's settings that differ"),
        ("curriculum", [STAGES[0] | {"start": 20, "stop": 30}], "would never act"),
        ("curriculum", [STAGES[0] | {"task": {"pears": 2}}], "curriculum.0.task: Unknown .*pairs"),
        ("curriculum", [STAGES[0] | {"task": {"items": 9}}], "changes what the tokens mean"),
        ("curriculum", [STAGES[0] | {"task": {"name": "index"}}], "cannot change task.name"),
    ],
)
def test_a_schedule_that_cannot_act_as_written_is_refused(key, items, message, tmp_path):
    with pytest.raises(InputError, match=message):
        plan(PLAIN, {f"train.{key}": items}, tmp_path)


@pytest.mark.slow
def test_a_stage_of_a_finite_task_trains_on_its_own_examples_and_never_on_held_out_ones(tmp_path):
    settings = {k: v for k, v in PLAIN.items() if k != "task"} | {"task": "modular"}

    def staged(share):
        return {
            "task.modulus": 7,
            "train.curriculum": [{"task": {"train_share": share}, "stop": 3}],
        }

    with pytest.raises(InputError, match="trains on held-out examples"):
        plan(settings, staged(0.9) | {"task.train_share": 0.5}, tmp_path)
    changes = staged(0.1) | {"task.train_share": 0.5, "train.batch": "all"}
    run = jaxattn.train(settings, changes, tmp_path, progress=False)
    few = jaxattn.tasks.Modular(modulus=7, train_share=0.1).subset(99, held_out=False)
    logits = run.model(0)(few).logits[:, -1:]
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, few.answer).mean()
    assert len(few) == 5 and run.training_log.train_loss[0, 1] == pytest.approx(float(loss), 1e-5)


@pytest.mark.slow
def test_a_sweep_can_leave_its_boundaries_on_evaluation_steps(doses, tmp_path):
    (timeline,) = train(tmp_path, {"evaluate.locate": False, "train.group_size": 2}).phases()
    assert not timeline.located and doses.phases()[0].located
