import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from my_lab import Largest
from support import SMALL, assert_same_bits, assert_same_run, digests, train

import jaxattn
from jaxattn import InputError
from jaxattn.training.config import Training
from jaxattn.training.plans import resources
from jaxattn.training.programs import Programs
from jaxattn.training.sets.held_out import draw_examples
from jaxattn.training.step.batches import training_batch


def test_a_member_follows_a_plain_optax_loop(run):
    config = jaxattn.Config(**run.member_settings(2)).filled()
    model = run.model(0, member=2)
    rate = optax.linear_schedule(1e-3, 1e-2, 9)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.98, weight_decay=0.01)
    )

    @jax.jit
    def update(params, state, batch):
        def loss(params):
            logits = model.with_params(params)(batch.tokens).logits[:, -1]
            return optax.softmax_cross_entropy_with_integer_labels(
                logits, batch.answer[:, 0]
            ).mean()

        value, gradients = jax.value_and_grad(loss)(params)
        changes, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, changes), state, value

    params, state = model.params, optimizer.init(model.params)
    for at in range(1, 21):
        params, state, loss = update(params, state, training_batch(config, at))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), params, run.params(20, 2)
    )
    assert run.training_log.train_loss.sel(member=2, step=20) == pytest.approx(
        float(loss), rel=1e-4
    )


@pytest.mark.parametrize(
    ("schedule", "decay"),
    [
        ("constant", optax.constant_schedule(2.0)),
        ("linear", optax.linear_schedule(2.0, 0.2, 40)),
        ("cosine", optax.cosine_decay_schedule(2.0, 40, alpha=0.1)),
    ],
)
def test_schedules(schedule, decay):
    settings = Training(
        steps=60,
        learning_rate=2,
        schedule=schedule,
        warmup_steps=10,
        decay_steps=50,
        final_rate_ratio=0.1,
    )
    rates = jax.vmap(settings.rate)(jnp.arange(1, 61))
    np.testing.assert_allclose(rates[:10], np.arange(1, 11) / 5, rtol=1e-6)
    np.testing.assert_allclose(rates[10:], [decay(count) for count in range(50)], rtol=1e-5)


@pytest.mark.slow
def test_optimisers_and_shapes_are_swept_together(tmp_path):
    products = [{"train.optimizer": ["sgd", "muon"]}, {"model.layers": [2]}]
    run = train(tmp_path, {"sweep": products, "train.steps": 60, "evaluate.every": 30})
    loss = run.metrics.loss.values
    assert (loss[:, -1] < loss[:, 0] - 0.1).all()
    assert np.isnan(run.metrics.positional.sel(layer=1, step=60)).all("head").values.tolist() == [
        True,
        True,
        False,
    ]

    def change(member):
        before, after = (
            run.params(at, member)["layer_0"]["attention"]["value"]["kernel"] for at in (0, 1)
        )
        return np.linalg.svd((before * (1 - 1e-3 * 0.01) - after) / 1e-3, compute_uv=False)

    assert change(0).max() < 1  # SGD: part of a clipped gradient.
    assert 0.6 < change(1)[3] <= change(1)[0] < 1.3  # Muon: orthogonalised.


@pytest.mark.bits
def test_a_member_has_the_same_bits_in_any_company(run, tmp_path):
    other = train(tmp_path, {"sweep.model.position.base": [100, 5], "train.steps": 40})
    assert_same_bits(other.params(40, member=0), run.params(40, member=1))
    assert not np.allclose(*(run.params(40, m)["readout"]["kernel"] for m in (0, 1)))


def test_data_seed_parts_the_data_from_the_initialisation(run, tmp_path):
    sweep = [{"data_seed": [0, 1]}, {"seed": [1], "data_seed": [0]}]
    other = train(tmp_path, {"sweep": sweep, "train.steps": 5})
    assert_same_bits(other.params(5, 0), run.params(5, 1))
    assert_same_bits(other.params(0, 1), run.params(0, 1))
    for member, at in [(1, 5), (2, 0)]:
        assert not np.allclose(
            *(p["readout"]["kernel"] for p in (other.params(at, member), run.params(at, 1)))
        )


def test_a_diverged_member_is_marked_and_spoils_no_other(run, tmp_path):
    both = train(tmp_path, {"model.position.base": 100, "sweep.train.learning_rate": [1e5, 1e-2]})
    lost, fine = both.phases()
    at = lost.diverged_step
    assert (lost.outcome, lost.transition_step, lost.phases[-1].end) == ("diverged", None, at)
    assert np.isfinite(both.params(at - 1, 0)["readout"]["kernel"]).all()
    assert np.isnan(both.params(at, 0)["readout"]["kernel"]).all()
    assert both.metrics.accuracy.sel(member=0, step=slice(at, None)).isnull().all()
    verdicts = both.replay({"name": "accuracy", "per_example": True}, [at], [0])
    assert not verdicts.correct.any() and not verdicts.agrees.any()
    assert fine.phases == run.phases()[1].phases
    assert_same_bits(both.params(300, 1), run.params(300, 1))
    assert jaxattn.report.plot_overview(both.metrics, both.phases()).axes


@pytest.mark.bits
def test_more_values_and_steps_extend_a_run_and_change_nothing_stored(run, tmp_path):
    opened = train(tmp_path, {"sweep.model.position.base": [1], "train.steps": 77})
    assert opened.metrics.step[-1] == 77
    before = digests(tmp_path / "groups")
    train(tmp_path)
    assert before.items() <= digests(tmp_path / "groups").items()
    assert_same_run(opened, run, steps=[0, 77, 78, 300])

    reseeded = train(tmp_path, {"sweep.seed": [1, 0]})
    assert [member["seed"] for member in reseeded.members] == [0, 0, 0, 1, 1, 1]
    assert [timeline.settings for timeline in reseeded.phases()] == reseeded.members


@pytest.mark.slow
def test_an_extension_can_be_taken_back_until_it_is_trained(run, tmp_path, monkeypatch):
    train(tmp_path, {"train.steps": 77})
    with monkeypatch.context() as patch:
        patch.setattr("jaxattn.runs.execute._train", lambda plan, prepared, stop, *_: stop.set())
        with pytest.raises(jaxattn.Interrupted):
            train(tmp_path, {"train.steps": 30_000, "sweep.seed": [0, 1]})
    assert len(jaxattn.open_run(tmp_path).members) == 6
    again = train(tmp_path)
    assert again.members == [member | {"seed": 0} for member in run.members]
    assert again.metrics.loss.values.tolist() == run.metrics.loss.values.tolist()


def test_chance_is_that_of_guessing_the_whole_answer():
    class Pair(Largest):
        def sample(self, key):
            tokens = super().sample(key).tokens
            return jaxattn.Example(tokens, answer=tokens[:2])

    programs = Programs(jaxattn.Config(task=Pair(), evaluate={"examples": 8}))
    assert draw_examples(programs, jax.devices()[0]).chance == pytest.approx(1 / 11**2)


@pytest.mark.slow
def test_a_decaying_schedule_is_extended_only_if_it_stays_the_same(tmp_path):
    cosine = {"model.position.base": 1, "train.schedule": "cosine", "train.steps": 20}
    train(tmp_path / "tied", cosine)
    with pytest.raises(InputError, match=r"change the learning-rate schedule.*jaxattn fork"):
        train(tmp_path / "tied", cosine | {"train.steps": 40})
    with pytest.warns(UserWarning, match="rate is zero after step 20"):
        train(tmp_path / "tied", cosine | {"train.steps": 40, "train.decay_steps": 20})

    train(tmp_path / "grown", cosine | {"train.decay_steps": 40})
    grown = train(tmp_path / "grown", cosine | {"train.decay_steps": 40, "train.steps": 40})
    assert_same_run(grown, train(tmp_path / "whole", cosine | {"train.steps": 40}), [40])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train.learning_rate": 0.5}, "train.learning_rate was 0.01, is now 0.5"),
        ({"train.steps": 10}, "train.steps was 300, is now 10"),
        ({"seed": 1}, r"member \d: seed was 0, is now 1\)"),
        ({"sweep.model.position.base": [1, 100]}, "model.position.base was 10000"),
    ],
)
def test_any_other_change_is_refused_with_the_difference(run, change, message):
    before = digests(run.path)
    with pytest.raises(InputError, match=message):
        train(run.path, change)
    assert digests(run.path) == before


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("")
    with pytest.raises(InputError, match="holds other files"):
        train(tmp_path)
    with pytest.raises(InputError, match="is a file"):
        train(tmp_path / "thesis.tex" / "run")


@pytest.mark.parametrize("change", [{}, {"checkpoint.every": 50}])
@pytest.mark.slow
def test_the_estimate_of_disk_is_within_a_quarter(tmp_path, change):
    estimate = jaxattn.estimate(SMALL, change, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert (estimate.members, estimate.groups, estimate.compilations) == (3, 2, 1)
    size = sum(path.stat().st_size for path in digests(train(tmp_path / "run", change).path))
    assert estimate.disk_bytes == pytest.approx(size, rel=0.25)


@pytest.mark.slow
def test_a_run_too_large_for_the_disk_is_told_what_would_fit(tmp_path, monkeypatch):
    usage = resources.shutil.disk_usage(tmp_path)._replace(free=600_000)
    monkeypatch.setattr(resources.shutil, "disk_usage", lambda path: usage)
    with pytest.raises(InputError, match=r"fit with checkpoint.every=(\d+)") as refusal:
        train(tmp_path / "run")
    assert not (tmp_path / "run").exists()
    fitting = train(tmp_path / "run", {"checkpoint.every": str(refusal.value).split("=")[1][:-1]})
    assert sum(path.stat().st_size for path in digests(fitting.path)) < usage.free


def test_a_model_too_large_for_memory_is_refused_before_it_is_made(tmp_path):
    with pytest.raises(InputError, match="of memory"):
        train(tmp_path / "run", {"model.width": 2**20})
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.traces
def test_the_users_jax_options_change_no_bits(run, tmp_path):
    options = {"jax_enable_x64": True, "jax_default_prng_impl": "rbg", "jax_debug_nans": True}
    options |= {"jax_random_seed_offset": 1, "jax_numpy_dtype_promotion": "strict"}
    previous = {name: jax.config.values[name] for name in options}
    try:
        for name, value in options.items():
            jax.config.update(name, value)
        other = train(tmp_path)
    finally:
        for name, value in previous.items():
            jax.config.update(name, value)
    assert_same_run(other, run, [300])
