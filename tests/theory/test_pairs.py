import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax
from support import assert_same_bits

import jaxattn
from jaxattn import InputError, PairBlock, theory
from jaxattn.model import Signature
from jaxattn.probes import PairSolution, Scores
from jaxattn.tasks import CategoryPairs

TASK = CategoryPairs(categories=3, length=5, table_seed=7)
EXAMPLES = jax.jit(lambda key: TASK.batch(key, 256))(jax.random.key(0))
QUICK = {"train.batch": 64, "evaluate.examples": 64, "evaluate.probes": [], "sweep": None}


def test_targets_come_from_the_table():
    jaxattn.check_task(TASK, examples=8)
    for tokens, answer in zip(*jax.device_get((EXAMPLES.tokens, EXAMPLES.answer)), strict=True):
        assert answer.tolist() == [TASK.table[pair] for pair in itertools.pairwise(tokens[:, 0])]


@pytest.mark.parametrize(
    ("attends_to", "kept", "with_softmax"),
    [("anything", slice(8), False), ("positions", slice(3, 8), True), ("categories", slice(3), 0)],
)
def test_the_block_follows_its_formula(attends_to, kept, with_softmax):
    block = PairBlock(attends_to=attends_to, softmax=bool(with_softmax), init_std=1, mlp_width=7)
    model = jaxattn.Model.init(block, Signature(8, 1, (5, 2)), jax.random.key(1))
    params, tokens = jax.device_get((model.params, EXAMPLES.tokens[0]))
    x = np.eye(8)[tokens].sum(axis=1).T
    w = np.zeros((8, 8))
    w[kept, kept] = params["query_key"][kept, kept]
    s = x.T @ w @ x
    z = x + params["value"] @ x @ (softmax(s, axis=0) if with_softmax else s)
    z = (z - z.mean(axis=0)) / z.std(axis=0)
    y = params["readout"]["kernel"].T @ np.maximum(params["mlp_in"]["kernel"].T @ z, 0)
    np.testing.assert_allclose(model(tokens).logits, y.T, atol=1e-4)


@pytest.mark.parametrize("held_in", ["mlp", "query_key", "value"])
def test_each_solution_is_exact_and_is_recognised(held_in):
    model = theory.pair_solution(TASK, held_in)
    np.testing.assert_allclose(model(EXAMPLES).logits[:, 1:, 0], EXAMPLES.answer, atol=1e-5)
    found = jax.jit(lambda examples: PairSolution()(model, TASK, examples))(EXAMPLES)
    ((_, names),) = found["resemblance"].axes
    resemblance = dict(zip(names, found["resemblance"].values.tolist(), strict=True))
    assert resemblance.pop(held_in) > 0.9 and max(resemblance.values()) < 0.01
    used = np.asarray(found["block_norm"].values > 0)
    assert used.sum() == 2 and (found["block_ablation_loss"].values > 0.5).tolist() == used.tolist()


def test_the_reduced_loss_is_the_mean_over_every_sequence():
    draws = np.random.default_rng(0)
    attention = draws.normal(size=4)
    value, target = draws.normal(size=(2, 3, 3))
    errors = [
        np.sum((value[:, sequence] @ attention - target[:, sequence[-1]]) ** 2)
        for sequence in itertools.product(range(3), repeat=4)
    ]
    loss = theory.reduced_loss((jnp.array(attention), jnp.array(value)), jnp.array(target))
    assert loss == pytest.approx(np.mean(errors), rel=1e-5)


def test_the_stationary_points_have_no_gradient():
    target = jnp.asarray(TASK.table.T)
    for point in theory.stationary_points(target, positions=5).values():
        loss, gradient = jax.value_and_grad(theory.reduced_loss)(point, target)
        assert loss > 0.1 and max(abs(part).max() for part in gradient) < 1e-5


@pytest.mark.slow
def test_lbfgs_descends_on_its_batch_and_resumes_bit_for_bit(tmp_path):
    def train(name, steps):
        changes = QUICK | {"train.steps": steps, "sweep": [{"seed": [0, 1]}], "train.group_size": 2}
        return jaxattn.train("pairs", changes, tmp_path / name, progress=False)

    whole = train("whole", 60)
    loss = whole.training_log.train_loss.values[:, 1:]
    assert (np.diff(loss) < 0).all() and (loss[:, -1] < 0.2 * loss[:, 0]).all()
    train("parts", 23)
    assert_same_bits(train("parts", 60).params(60, 1), whole.params(60, 1))


@pytest.mark.parametrize(
    ("changes", "hint"),
    [
        ({"train.fixed_batch": False}, "fixed_batch=true"),
        ({"train.clip_norm": 1}, "clip_norm=null"),
        ({"task.name": "index"}, "Use the task `pairs`"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(changes, hint, tmp_path):
    with pytest.raises(InputError, match=hint):
        jaxattn.estimate("pairs", QUICK | changes, tmp_path)


def test_probes_of_the_transformer_say_that_they_need_it():
    with pytest.raises(InputError, match=r"built with jaxattn\.Attention"):
        Scores()(theory.pair_solution(TASK, "mlp"), TASK, EXAMPLES)
