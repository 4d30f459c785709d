"""Influence against finite differences, real retrainings and planted faults."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import Averaging, train_index

import jaxattn
from jaxattn import InputError
from jaxattn.runs.attribution.attribute import Attribution
from jaxattn.training import influence


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return train_index(tmp_path_factory.mktemp("attribution") / "run", {"train.steps": 60})


def cross_entropy(model, batch):
    logits = model(batch).logits[:, -1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.answer[:, 0])


def test_a_batch_is_what_its_update_trained_on(small):
    loss = jax.jit(cross_entropy)(small.model(6), small.batch(7)).mean()
    assert loss == pytest.approx(small.training_log.train_loss.sel(step=7).item(), 1e-5)
    with pytest.raises(InputError, match="No update"):
        small.batch(0)


@pytest.mark.slow
def test_influence_equals_finite_differences_of_a_plain_optax_loop(small):
    stop = 12
    attribution = Attribution(small._history(), 0, "loss", {})
    found, *_ = attribution.window(0, stop).influence(attribution.target)
    model, examples = small.model(0), small.examples.as_batch()
    batches = jax.tree.map(lambda *x: np.stack(x), *map(small.batch, range(1, stop + 1)))
    rates = jnp.asarray(small.training_log.learning_rate.values[0, 1:])
    adam = optax.adamw(lambda count: rates[count], b2=0.98, weight_decay=0.01)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), adam)

    @jax.jit
    def target(weights):
        def step(carry, given):
            (params, state), (batch, own) = carry, given
            loss = lambda at: jnp.mean(own * cross_entropy(model.with_params(at), batch))  # noqa: E731
            updates, state = optimiser.update(jax.grad(loss)(params), state, params)
            return (optax.apply_updates(params, updates), state), None

        start = model.params, optimiser.init(model.params)
        (params, _), _ = jax.lax.scan(step, start, (batches, weights))
        return cross_entropy(model.with_params(params), examples).mean()

    for place in [(1, 0), (3, 7), (9, 31), (11, 2)]:
        change = np.zeros(found.shape, np.float32)
        change[place] = 0.02
        difference = (target(1 + change) - target(1 - change)) / 0.04
        assert found[place] == pytest.approx(float(difference), rel=0.02, abs=2e-5)


KINDS = {
    "sgd": {"train.optimizer": {"name": "sgd", "momentum": 0.9}},
    "muon": {"train.optimizer": "muon"},
    "schedule-free": {"train.optimizer": Averaging},
    "frozen, in shards, with dropout": {
        "model.frozen_heads": [[0, 0]],
        "model.dropout": 0.1,
        "train.batch_shards": 2,
    },
    "in stages, with a penalty": {
        "task": {"name": "recall", "pairs": 3},
        "train.curriculum": [{"stop": 6, "task": {"pairs": 2}}],
        "train.penalties": [{"name": "entropy", "weight": 0.1}],
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_exact_for_other_ways_of_training(tmp_path, kind):
    settings = {"task": {"name": "index", "length": 3}, "model": {"layers": 1, "width": 16}}
    settings |= {"task": KINDS[kind].get("task", settings["task"])}
    changes = {"train": {"steps": 10, "batch": 8, "warmup_steps": 0, "learning_rate": 0.01}}
    changes |= {"evaluate": {"examples": 32, "probes": []}}
    changes |= {key: value for key, value in KINDS[kind].items() if key != "task"}
    run = jaxattn.train(settings, changes, tmp_path, progress=False)
    attribution = Attribution(run._history(), 0, "loss", {})
    window = attribution.window(3, 10)
    found = attribution.results(3, 10).influence.values.reshape(7, 8)
    direction = 0.01 * np.sign(found)
    above, below = (attribution.target(window.retrain(1 + s * direction), 10)[0] for s in (1, -1))
    assert np.sum(found * direction) == pytest.approx(float(above - below) / 2, rel=0.02)


@pytest.mark.slow
def test_a_line_search_is_refused(tmp_path):
    plain = {"fixed_batch": True, "clip_norm": None, "weight_decay": 0, "steps": 4}
    run = train_index(tmp_path, {"train": plain | {"optimizer": "lbfgs"}})
    with pytest.raises(InputError, match="line search"):
        run.attribute(0, 3)


@pytest.mark.slow
def test_few_states_are_kept_however_long_the_window(small, monkeypatch):
    attribution = Attribution(small._history(), 0, "loss", {})
    expected, *_ = attribution.window(0, 60).influence(attribution.target)
    monkeypatch.setattr(influence, "_KEPT_CHUNKS", 2)
    window = attribution.window(0, 60)
    counts = []

    def counting(*arguments, pull_back=window._pull_back, **options):
        counts.append(sum(array.shape == (10, 16, 16) for array in jax.live_arrays()))
        return pull_back(*arguments, **options)

    monkeypatch.setattr(window, "_pull_back", counting)
    np.testing.assert_array_equal(window.influence(attribution.target)[0], expected)
    assert max(counts) <= 3 * min(counts)  # Keeping all six chunks would make it six times.


@pytest.mark.slow
def test_a_failed_check_gives_no_ranking_and_names_a_window_that_holds(tmp_path):
    changes = {"task.length": 6, "train.steps": 160, "train.learning_rate": 0.3, "train.batch": 4}
    run = train_index(tmp_path, changes)
    with pytest.warns(UserWarning, match="No ranking is given"):
        found = run.attribute(0, 160)
    assert found.influence.isnull().all() and not found.retraining_correlation >= 0.7
    jaxattn.report.plot_influence(found)
    assert run.attribute(*found.shorter_window).retraining_correlation >= 0.7


@pytest.mark.slow
def test_the_most_harmful_rows_of_a_table_are_the_mislabelled_ones(command, tmp_path):
    random = np.random.default_rng(0)
    digits = random.integers(0, 10, (2000, 5))
    is_wrong = random.random(2000) < 0.05
    answers = (digits.max(axis=1) + is_wrong * random.integers(1, 10, 2000)) % 10
    lines = [f"{' '.join(map(str, row))},{answers[n]},n{n}" for n, row in enumerate(digits)]
    (tmp_path / "t.csv").write_text("\n".join(["input,answer,id", *lines]))
    run = jaxattn.train(tmp_path / "t.csv", {"train.steps": 400}, tmp_path / "run", progress=False)
    status, out, _ = command("attribute", run.path, "--start", 300, "--stop", 400, "--json")
    found = json.loads(out)
    rows = np.array(found["row"])
    assert status == 0 and found["id"] == [f"n{row}" for row in rows]
    assert found["text"][0].startswith(" ".join(map(str, digits[rows[0]])))
    worst = rows[np.argsort(found["influence"])[::-1]]
    assert is_wrong[worst[:40]].mean() >= 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"start": 9, "stop": 9}, "must come after"),
        ({"stop": 61}, "from 0 to 60"),
        ({"target": "los"}, "Did you mean 'loss'"),
        ({"where": {"depth": 1}}, "no stratum 'depth'"),
    ],
)
def test_bad_requests_are_refused(small, arguments, message):
    with pytest.raises(InputError, match=message):
        small.attribute(**{"start": 0, "stop": 9} | arguments)
