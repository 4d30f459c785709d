"""Any optax transformation, against a plain loop that keeps its state as optax does."""

import warnings
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_same_run, train_index

import jaxattn
from jaxattn.conformance.trials import as_in_training
from jaxattn.model.kernels import CpuKernels
from jaxattn.settings import flatten
from jaxattn.store import RunFolder, State
from jaxattn.training.programs import Programs
from jaxattn.training.step import update
from jaxattn.training.step.batches import training_batch
from jaxattn.training.step.opt_state import from_arrays, to_arrays

RATE = optax.linear_schedule(1e-2, 4e-2, 3)  # The warm-up below.
TRAIN = {"learning_rate": 4e-2, "warmup_steps": 4, "schedule": "constant", "clip_norm": None}
# Each is given a number by jaxattn, and a schedule by the plain loop.
RECIPES = {
    "injected": lambda rate: optax.inject_hyperparams(optax.adam)(rate),
    "guarded": lambda rate: optax.apply_if_finite(optax.inject_hyperparams(optax.sgd)(rate), 2),
    "short moments": lambda rate: optax.adam(rate, mu_dtype=jnp.bfloat16),
    "noisy": lambda rate: optax.noisy_sgd(rate, key=jax.random.key(1)),
    "factored": lambda rate: optax.adafactor(rate, min_dim_size_to_factor=4),
}


class Recipe(jaxattn.Optimizer):
    kind: str

    def build(self, learning_rate, weight_decay):
        return RECIPES[self.kind](learning_rate)


class Bigram(jaxattn.Architecture):
    def module(self, signature):
        return nn.Embed(signature.vocabulary_size, signature.output_size)


def family_of(optimizer, task="index", model=None, **train):
    train = TRAIN | {"optimizer": optimizer, "batch": 16, "weight_decay": 0} | train
    return Programs(jaxattn.Config(task=task, model=model or Bigram(), train=train))


def trained(programs, steps=4):
    def run(config):
        take_step = partial(
            update.update, config, programs.signature, CpuKernels("float32", True), 1
        )
        start = update.initial_state(config, programs.signature)
        return start.params, *jax.lax.scan(take_step, start, jnp.arange(1, steps + 1))

    return as_in_training(programs.config, run)


@pytest.mark.parametrize("kind", RECIPES)
def test_an_optimiser_follows_a_plain_loop_and_logs_its_rate(kind):
    programs = family_of(Recipe(kind=kind))
    (start, end, log), optimizer = trained(programs), RECIPES[kind](RATE)

    def loss(params, batch):
        logits = params["embedding"][batch.tokens[:, -1]]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.answer[:, 0]).mean()

    @jax.jit
    def plain(params, opt_state, at):
        gradients = jax.grad(loss)(params, training_batch(programs.config, at))
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    params, opt_state = start, optimizer.init(start)
    for at in range(1, 5):
        params, opt_state = plain(params, opt_state, at)
    assert np.abs(params["embedding"] - start["embedding"]).max() > 1e-3
    np.testing.assert_allclose(end.params["embedding"], params["embedding"], atol=1e-5)
    np.testing.assert_allclose(log["learning_rate"], [1e-2, 2e-2, 3e-2, 4e-2], rtol=1e-6)
    assert {array.dtype.itemsize for array in end.opt_state.values()} == {4}


def test_a_state_of_any_leaves_comes_back_unchanged():
    state = (jnp.array([True, False]), jnp.bfloat16(1.5), jnp.zeros((0, 3)), jnp.int8(-3))
    for one in (state, jnp.float32(2)):
        back = from_arrays(to_arrays(one), jax.tree.map(jnp.zeros_like, one))
        jax.tree.map(partial(np.testing.assert_array_equal, strict=True), back, one)
    assert set(to_arrays(state)) == {"0", "1", "3"}  # Orbax stores no empty array.


def test_a_rate_of_the_optimisers_own_is_logged_if_injected_and_else_is_nan():
    class Injected(jaxattn.Optimizer):
        def build(self, learning_rate, weight_decay):
            return optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.4, 0, 4))

    class Hidden(jaxattn.Optimizer):
        def build(self, learning_rate, weight_decay):
            return optax.sgd(optax.linear_schedule(learning_rate, 0, 4))

    class Fixed(jaxattn.Optimizer):
        def build(self, learning_rate, weight_decay):
            return optax.sgd(0.1)

    rates = [trained(family_of(kind()))[2]["learning_rate"] for kind in (Injected, Hidden, Fixed)]
    np.testing.assert_allclose(rates, [[0.4, 0.3, 0.2, 0.1], *[[np.nan] * 4] * 2], rtol=1e-6)


class SpoilsStepTwo(jaxattn.Penalty):
    def value(self, model, activations, batch, step):
        return model.params["embedding"].sum() * jnp.where(step == 2, jnp.nan, 0)


@pytest.mark.parametrize(("kind", "finite"), [("guarded", [1, 1, 1]), ("injected", [1, 0, 0])])
def test_a_bad_gradient_ends_a_member_unless_its_optimiser_skips_it(kind, finite):
    _, end, log = trained(family_of(Recipe(kind=kind), penalties=[SpoilsStepTwo()]), steps=3)
    assert log["finite"].tolist() == finite
    assert np.isfinite(end.params["embedding"]).all() == finite[-1]


@pytest.mark.slow
def test_second_order_optimisers_get_the_objective():
    class Sophia(jaxattn.Optimizer):
        def build(self, learning_rate, weight_decay):
            return optax.contrib.sophia(learning_rate)

    task, model = {"name": "index", "length": 4}, jaxattn.Transformer(layers=1, width=8)
    with jax.numpy_rank_promotion("allow"):
        _, _, log = trained(family_of(Sophia(), task, model, fixed_batch=True, learning_rate=1e-3))
    assert (np.diff(log["train_loss"]) < 0).all()


def test_muon_refuses_a_model_without_hidden_matrices():
    with pytest.raises(jaxattn.InputError, match="no hidden `kernel`"):
        trained(family_of("muon"))


@pytest.mark.bits
@pytest.mark.slow
def test_wrapped_state_is_stored_resumed_and_forked(tmp_path):
    changes = {"train.optimizer": Recipe(kind="guarded"), "train.weight_decay": 0}
    changes |= {"checkpoint.every": 7}
    whole = train_index(tmp_path / "whole", changes)
    train_index(tmp_path / "cut", changes | {"train.steps": 10})
    assert_same_run(whole, train_index(tmp_path / "cut", changes), [3, 20])
    fork = whole.fork(9, {"train.learning_rate": 0}, out=tmp_path / "fork", progress=False)
    np.testing.assert_equal(fork.params(20), whole.params(9))
    assert fork.training_log.learning_rate.max() == 0


def test_clipping_does_not_spread_a_nan_that_the_optimiser_drops():
    class SpoilsOneEntry(jaxattn.Penalty):
        def value(self, model, activations, batch, step):
            return model.params["embedding"][0, 0] * jnp.nan

    class DropsNans(jaxattn.Optimizer):
        def build(self, learning_rate, weight_decay):
            return optax.chain(optax.zero_nans(), optax.sgd(learning_rate))

    spoilt = family_of(DropsNans(), penalties=[SpoilsOneEntry()], clip_norm=0.01)
    _, end, _ = trained(spoilt)
    _, expected, _ = trained(family_of(DropsNans(), clip_norm=0.01))
    np.testing.assert_allclose(end.params["embedding"], expected.params["embedding"], atol=1e-7)


def test_muon_spares_a_readout_at_any_depth():
    matrix = {"kernel": np.ones((2, 2))}
    chosen = jaxattn.Config(task="index", train={"optimizer": "muon"}).train.optimizer._dimensions(
        {"body": {"readout": matrix, "hidden": matrix}}
    )["body"]
    assert chosen["readout"]["kernel"] is None and chosen["hidden"]["kernel"] is not None


class ScheduleFree(jaxattn.Optimizer):
    b1: jaxattn.Traced[float] = 0.9
    wrapped: bool = False

    def build(self, learning_rate, weight_decay):
        plain = optax.contrib.schedule_free_sgd(learning_rate, None, self.b1, weight_decay)
        if not self.wrapped:
            return plain
        return optax.apply_if_finite(optax.chain(optax.masked(plain, {"embedding": True})), 2)


def bigram_gradient(programs, weights, at):
    batch = training_batch(programs.config, jnp.int32(at))

    def loss(embedding):
        logits = embedding[batch.tokens[:, -1]]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.answer[:, 0]).mean()

    return np.asarray(jax.grad(loss)(weights))


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_schedule_free_run_holds_the_average_of_its_plain_steps(wrapped):
    programs = family_of(ScheduleFree(wrapped=wrapped), learning_rate=2, warmup_steps=0)
    start, end, _ = trained(programs)
    x = start["embedding"]
    z = x
    for at in range(1, 5):
        z = z - 2 * bigram_gradient(programs, 0.1 * z + 0.9 * x, at)
        x = (1 - 1 / at) * x + z / at
    assert np.abs(0.1 * (z - x)).max() > 1e-3  # The trained weights are that far from it.
    np.testing.assert_allclose(end.params["embedding"], x, atol=1e-5)


def test_an_optimiser_can_name_its_own_evaluation_weights():
    class Averaged(jaxattn.Optimizer):
        def build(self, learning_rate, weight_decay):
            def update(updates, average, params):
                stepped = optax.apply_updates(params, updates)
                return updates, optax.incremental_update(stepped, average, 0.5)

            averaging = optax.GradientTransformation(lambda params: params, update)
            return optax.chain(optax.sgd(learning_rate), averaging)

        def evaluation_params(self, opt_state, params):
            return opt_state[1]

    programs = family_of(Averaged(), learning_rate=2, warmup_steps=0)
    start, end, _ = trained(programs)
    weights = start["embedding"]
    average = weights
    for at in range(1, 5):
        weights = weights - 2 * bigram_gradient(programs, weights, at)
        average = (average + weights) / 2
    np.testing.assert_allclose(end.params["embedding"], average, atol=1e-5)


def test_a_schedule_free_member_that_diverges_stays_so():
    class SpoilsValue(jaxattn.Penalty):
        def value(self, model, activations, batch, step):
            return jnp.where(step == 2, jnp.nan, 0.0)

    _, _, log = trained(family_of(ScheduleFree(), penalties=[SpoilsValue()]))
    assert log["finite"].tolist() == [True, False, False, False]


def test_a_frozen_head_of_a_schedule_free_model_stays_still():
    freeze = {"name": "freeze", "heads": [[0, 0]]}
    model = jaxattn.Transformer(layers=1, width=8)
    programs = family_of(ScheduleFree(), {"name": "index", "length": 4}, model, steering=[freeze])
    start, end, _ = trained(programs)
    name = "layer_0.attention.value.kernel"
    frozen, free = np.split(np.abs(end.params[name] - start[name]), 2, axis=-1)
    assert frozen.max() < 1e-6 and free.max() > 1e-4


@pytest.mark.bits
@pytest.mark.slow
def test_a_schedule_free_run_is_measured_resumed_and_forked_at_its_average(tmp_path):
    changes = {"train.optimizer": ScheduleFree(), "checkpoint.every": 7}
    whole = train_index(tmp_path / "whole", changes)
    train_index(tmp_path / "cut", changes | {"train.steps": 10})
    assert_same_run(whole, train_index(tmp_path / "cut", changes), [3, 20])
    control = whole.fork(9, {}, out=tmp_path / "control", progress=False)
    np.testing.assert_equal(control.params(20), whole.params(20))

    other = whole.fork(9, {"train.optimizer.b1": 0.5}, out=tmp_path / "other", progress=False)
    for run, b1 in ((whole, 0.9), (other, 0.5)):
        state = RunFolder(run.path).group(0).blocks()[-1].state()
        for name, x in state.params.items():
            y = state.opt_state[f"training_params.{name}"]
            np.testing.assert_allclose(
                b1 * x + (1 - b1) * state.opt_state[f"z.{name}"], y, atol=1e-6
            )


@pytest.mark.slow
def test_a_schedule_free_run_that_stored_its_trained_weights_goes_on_so(tmp_path, monkeypatch):
    def as_in_format_2(optimizer, params, opt_state, before=None):
        return State(flatten(params), to_arrays(opt_state))

    def trained_for(steps, name):
        changes = {"train.optimizer": ScheduleFree(), "train.steps": steps, "evaluate.probes": []}
        return train_index(tmp_path / name, changes | {"checkpoint.every": 10})

    with monkeypatch.context() as patch:
        patch.setattr(update, "state_of", as_in_format_2)
        patch.setattr("jaxattn.store.blocks.environment_digest", lambda: "another version")
        whole = trained_for(20, "whole")
        expected = {step: flatten(whole.params(step)) for step in (7, 20)}
        trained_for(10, "begun")
    with warnings.catch_warnings(action="ignore"):  # Another program may round otherwise.
        extended = trained_for(20, "begun")
        fork = extended.fork(10, out=tmp_path / "fork", progress=False)
        for run, step in [(extended, 7), (extended, 20), (fork, 20)]:
            for name, array in flatten(run.params(step)).items():
                np.testing.assert_allclose(array, expected[step][name], atol=1e-5)


@pytest.mark.slow
def test_a_fork_starts_another_optimiser_from_the_parents_weights(tmp_path):
    parent = train_index(tmp_path / "parent")
    changes = {"train.optimizer": ScheduleFree(), "train.learning_rate": 1e-6}
    fork = parent.fork(15, changes, out=tmp_path / "fork", progress=False)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), fork.params(18), parent.params(15))
