"""Penalties and schedules of one's own."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from my_recipe import AttentionEntropy, Halving
from scipy.stats import entropy
from support import INDEX, assert_same_bits, train_index

import jaxattn
from jaxattn import InputError
from jaxattn.runs.train import plan
from jaxattn.training.step.batches import training_batch
from jaxattn.training.step.objective import objective_and_gradients


class Poison(jaxattn.Penalty):
    """Its gradient is NaN."""

    weight: jaxattn.Traced[float] = 0.0

    def value(self, model, activations, batch, step):
        return step + jnp.sqrt(jnp.sum(0 * activations["final"]) + 0 * model(batch).logits.sum())


OWN = {"train.penalties": [AttentionEntropy(start=5, stop=15)], "train.group_size": 2}
OWN |= {"train.schedule": Halving(every=8), "train.warmup_steps": 100}


@pytest.fixture(scope="module")
def doses(tmp_path_factory):
    swept = OWN | {"sweep.train.penalties.0.weight": [0, 5]}
    return train_index(tmp_path_factory.mktemp("doses"), swept)


def config_of(run, member):
    return jaxattn.Config(**run.member_settings(member)).filled()


def test_doses_share_a_compilation_and_part_at_the_start_step(doses):
    assert doses.members == [{"train.penalties.0.weight": weight} for weight in (0, 5)]
    assert len({config_of(doses, member).compile_key() for member in (0, 1)}) == 1
    assert_same_bits(doses.params(5, 0), doses.params(5, 1))
    logged = doses.training_log.penalty_attention_entropy
    assert logged.sel(member=0, step=7) != logged.sel(member=1, step=7)
    assert logged.sel(member=1, step=16) < logged.sel(member=0, step=16) - 0.1


def test_the_log_has_the_unweighted_penalty_and_the_tasks_own_loss(doses):
    batch, log = training_batch(config_of(doses, 1), 10), doses.training_log.sel(member=1, step=10)
    logits, activations = jax.jit(lambda model: model(batch))(doses.model(9, 1))
    expected = entropy(np.asarray(activations["layer_0.pattern"]), axis=-1).mean()
    assert log.penalty_attention_entropy == pytest.approx(expected, rel=1e-4)
    chosen = np.take_along_axis(jax.nn.log_softmax(logits[:, -1]), batch.answer, axis=1)
    assert log.train_loss == pytest.approx(-float(chosen.mean()), rel=1e-4)


def test_the_gradient_is_that_of_the_weighted_sum_from_start_to_stop(doses):
    config, model = config_of(doses, 1), doses.model(9, 1)
    sharded = config.model_copy(
        update={"train": config.train.model_copy(update={"batch_shards": 2})}
    )
    batch, model = training_batch(config, 1), replace(model, dropout_key=jax.random.key(0))

    def literal(params, weight):
        logits, activations = model.with_params(params)(batch)
        chosen = jnp.take_along_axis(jax.nn.log_softmax(logits[:, -1]), batch.answer, axis=1)
        return weight * AttentionEntropy().value(None, activations, None, None) - chosen.mean()

    expected = jax.jit(jax.grad(literal))
    for settings in (config, sharded):
        found = jax.jit(lambda at, c=settings: objective_and_gradients(model, c, batch, at)[1])
        for at, weight in [(5, 0), (6, 5), (15, 5), (16, 0)]:
            both = map(jax.tree.leaves, (found(at), expected(model.params, float(weight))))
            for one, other in zip(*both, strict=True):
                np.testing.assert_allclose(one, other, atol=1e-5)


def test_a_penalty_that_does_not_act_cannot_spoil_the_gradient(doses):
    settings = doses.member_settings(0)
    settings["train"]["penalties"] = [Poison()]
    config, model = jaxattn.Config(**settings).filled(), doses.model(0, 0)
    find = jax.jit(lambda at: objective_and_gradients(model, config, training_batch(config, 1), at))
    (_, terms), gradients = find(3)
    assert terms["penalty_poison"] == 3
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


def test_an_own_schedule_is_a_factor_on_the_rate(doses):
    rates = doses.training_log.learning_rate.sel(member=0, step=[1, 8, 9, 17])
    np.testing.assert_allclose(rates, [3e-2, 3e-2, 1.5e-2, 0.75e-2], rtol=1e-6)


def test_the_stored_settings_give_the_same_members_again(doses):
    again = plan(doses.settings, None, doses.path)
    assert not again.unfinished and len(again.configs) == 2


@pytest.mark.slow
def test_a_fork_changes_a_weight_and_goes_back_to_a_built_in_schedule(doses, tmp_path):
    changes = {"train.penalties.0.weight": 0, "train.schedule": "constant", "train.warmup_steps": 0}
    fork = doses.fork(5, changes, out=tmp_path, members=[1], progress=False)
    np.testing.assert_allclose(fork.training_log.learning_rate[0, 1:], 3e-2)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), fork.params(8), doses.params(8, 0)
    )


def test_built_in_and_own_schedules_are_swept_together(tmp_path):
    changes = {"sweep.train.schedule": ["Cosine", "my_recipe:Halving"], "train.schedule.every": 3}
    first = plan(INDEX, changes, tmp_path)
    for planned in (first, plan(first.manifest.settings, None, tmp_path)):
        assert [one.train.schedule for one in planned.configs] == ["cosine", Halving(every=3)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.penalties": [AttentionEntropy(), AttentionEntropy()]}, "its own label"),
        ({"train.penalties": [{"name": AttentionEntropy, "start": 4, "stop": 4}]}, "after start"),
        ({"train.penalties.0.weight": 1}, "lists no item 0"),
        (OWN | {"train.penalties.0.wieght": 1}, "Did you mean 'weight'"),
        ({"train.penalties": ["sparsity"]}, "Choose from: entropy, positional, symbolic"),
        ({"train.schedule": "cosin"}, "Did you mean 'cosine'"),
        ({"train.schedule.every": 3}, "Unknown setting 'train.schedule.every'"),
        ({"train.schedule": "my_recipe:AttentionEntropy"}, "subclass of jaxattn.Schedule"),
    ],
)
def test_slips_in_the_settings_are_named(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        plan(INDEX, changes, tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.penalties": [AttentionEntropy(start=20)]}, "never acts"),
        ({"train.schedule": Halving()}, "warmup_steps has no effect"),
    ],
)
def test_what_cannot_act_is_warned_of(changes, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        plan(INDEX, changes, tmp_path)
