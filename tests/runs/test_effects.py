"""What each setting means on a resume, a fork and a replay. Whatever cannot take effect is said."""

import json
import shutil
import warnings
from types import SimpleNamespace
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from pydantic import Field
from support import INDEX, train_index

import jaxattn
from jaxattn import InputError
from jaxattn.probes import Accuracy
from jaxattn.runs.forking.branches import Branch
from jaxattn.runs.forking.plan import plan_fork
from jaxattn.runs.train import plan
from jaxattn.runtime import compiling
from jaxattn.settings.keys import flatten
from jaxattn.store import RunFolder

ACTS, WARNS, REFUSED = "acts", "warns", "refused"
# A resumed run can only gain steps and members. These are its meanings on a fork and on a replay.
NETWORK, SHAPE, UNUSED = (ACTS, ACTS), (REFUSED, REFUSED), (WARNS, WARNS)
TRAINING, IN_TRAINING_ONLY = (ACTS, REFUSED), (ACTS, WARNS)
MEANINGS = {
    "task.name": ("retrieval", SHAPE),
    "task.length": (4, SHAPE),
    "task.symbols": (4, SHAPE),
    "task.extra_tokens": (2, NETWORK),
    "model.name": ("pair_block", SHAPE),
    "model.layers": (2, SHAPE),
    "model.width": (8, SHAPE),
    "model.heads": (4, NETWORK),
    "model.key_heads": (1, SHAPE),
    "model.query_key_width": (4, SHAPE),
    "model.value_width": (4, SHAPE),
    "model.mlp_width": (4, SHAPE),
    "model.mlp_gate": (True, UNUSED),  # This model has no MLP.
    "model.activation": ("relu", UNUSED),
    "model.block": ("parallel", UNUSED),
    "model.mlp_bias": (True, UNUSED),
    "model.norm": ("none", SHAPE),
    "model.norm_epsilon": (0.1, NETWORK),
    "model.input_norms": (False, SHAPE),
    "model.query_key_norm": ("head", SHAPE),
    "model.output_norms": (True, SHAPE),
    "model.attention_bias": (True, SHAPE),
    "model.readout_bias": (True, SHAPE),
    "model.tied_readout": (True, SHAPE),
    "model.embedding_scale": (2, NETWORK),
    "model.residual": (False, NETWORK),
    "model.causal": (False, NETWORK),
    "model.attend_to_self": (False, NETWORK),
    "model.windows": ([3], NETWORK),
    "model.length_scaling": (True, NETWORK),
    "model.attention.name": ("linear", NETWORK),
    "model.logit_cap": (1, NETWORK),
    "model.readout_cap": (1, NETWORK),
    "model.init_std": (0.02, UNUSED),
    "model.embedding_dropout": (False, UNUSED),
    "model.key_gain": (0, UNUSED),  # It only draws the first weights.
    "model.dropout": (0.1, IN_TRAINING_ONLY),
    "model.convolution": (1, SHAPE),
    "model.ablated_heads": ([[0, 0]], NETWORK),
    "model.frozen_heads": ([[0, 0]], IN_TRAINING_ONLY),
    "model.position.name": ("alibi", NETWORK),
    "model.position.base": (100, NETWORK),
    "model.position.base_angle": (1, SHAPE),  # Unless `base` is made null.
    "model.position.angles": ([1], SHAPE),
    "model.position.planes": (1, NETWORK),
    "model.position.plane_mask": ([1, 0, 1, 1], NETWORK),
    "model.position.pairing": ("interleaved", NETWORK),
    "train.steps": (40, TRAINING),
    "train.batch": (16, TRAINING),
    "train.fixed_batch": (True, TRAINING),
    "train.learning_rate": (0.1, TRAINING),
    "train.optimizer.name": ("sgd", TRAINING),
    "train.optimizer.beta1": (0.5, TRAINING),
    "train.optimizer.beta2": (0.5, TRAINING),
    "train.optimizer.epsilon": (0.1, TRAINING),
    "train.weight_decay": (0.1, TRAINING),
    "train.clip_norm": (None, TRAINING),
    "train.schedule": ("linear", TRAINING),
    "train.warmup_steps": (2, (WARNS, REFUSED)),  # The fork comes after it.
    "train.decay_steps": (15, (WARNS, REFUSED)),  # The schedule is constant.
    "train.final_rate_ratio": (0.5, (WARNS, REFUSED)),
    "train.penalties": (["my_recipe:AttentionEntropy"], TRAINING),
    "train.steering": ([{"name": "ablate", "heads": [[0, 0]]}], NETWORK),
    "train.curriculum": ([{"stop": 18, "task": {"extra_tokens": 2}}], TRAINING),
    "train.group_size": (2, TRAINING),
    "train.batch_shards": (2, TRAINING),
    "train.precision": ("bfloat16", TRAINING),
    "checkpoint.every": (5, TRAINING),
    "evaluate.every": (5, TRAINING),
    "evaluate.growth": (0.5, TRAINING),
    "evaluate.examples": (8, NETWORK),
    "evaluate.seed": (1, NETWORK),
    "evaluate.probes": (["weight_norms"], TRAINING),
    "evaluate.locate": (False, TRAINING),
    "evaluate.hard_examples": (5, TRAINING),
    "evaluate.shallow": (True, TRAINING),
    "phases.residual": (0.2, TRAINING),
    "phases.systematic": (0.8, TRAINING),
    "phases.by": ("answer_position", TRAINING),
    "phases.heuristic": (0.8, TRAINING),
    "phases.chance_margin": (0.2, TRAINING),
    "phases.hold": (2, TRAINING),
    "phases.purity": (0.2, TRAINING),
    "phases.metric": ("token_accuracy", TRAINING),
    "phases.above": (0.8, TRAINING),
    "phases.below": (0.8, TRAINING),
    "phases.memorised": (0.3, TRAINING),
    "phases.adopt_shortcuts": (True, TRAINING),
    "seed": (1, TRAINING),
    "data_seed": (1, TRAINING),
    "trained_lengths": ([9, 9], UNUSED),  # Nothing in this model depends on a length.
}
ON_RESUME = {"phases.by": ACTS, "train.steps": ACTS, "train.decay_steps": WARNS}
ON_RESUME |= dict.fromkeys(["evaluate.hard_examples", "evaluate.shallow"], ACTS)
ON_RESUME["phases.adopt_shortcuts"] = ACTS
# One layer's last query sees every key, at the trained length. tests/model shows what these do.
NEED_ANOTHER_MODEL = ("model.causal", "model.length_scaling")


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return train_index(tmp_path_factory.mktemp("parent"))


def planned_fork(run, step, changes):
    return plan_fork(run._history(), [Branch(0, step, changes)], RunFolder(f"{run.path}-fork"))


def outcome(call, *arguments, **options):
    with warnings.catch_warnings(record=True, action="always") as said:
        try:
            call(*arguments, **options)
        except InputError:
            return REFUSED
    return WARNS if said else ACTS


def test_every_setting_has_a_meaning(parent):
    assert set(flatten(parent.member_settings())) == set(MEANINGS)


def differences(fork, parent):
    """What tells a fork at step 10 from its parent, by more than rounding."""
    last = fork.steps[-1]
    ours, theirs = flatten(fork.params(last)), flatten(parent.params(20))
    recorded = parent.metrics.sel(step=slice(10, None)).reset_coords(drop=True)
    (timeline,), (before,) = fork.phases(), parent.phases()
    differs = {
        "weights": not all(np.allclose(ours[name], theirs[name], atol=1e-5) for name in ours),
        "metrics": not is_close(fork.metrics.reset_coords(drop=True), recorded),
        "stored": fork.stored_steps() != list(range(10, last + 1)),
        "width": json.loads((fork.path / "run.json").read_text())["groups"][0]["size"] != 1,
        "rules": timeline.rules != before.rules,
        "located": timeline.located != before.located,
    }
    return {name for name in differs if differs[name]}


def is_close(one, other):
    try:
        xr.testing.assert_allclose(one, other, atol=1e-4)
    except AssertionError:
        return False
    return True


# What a setting that acts on a fork changes, by the start of its key. The last match counts.
CHANGES = {
    "": {"weights", "metrics"},
    "train.group_size": {"width"},
    "train.batch_shards": set(),  # It only lowers the memory.
    "checkpoint.": {"stored"},
    "evaluate.": {"metrics"},
    "evaluate.growth": set(),  # Its gaps grow only after this run's end.
    "evaluate.hard_examples": set(),  # Without heuristics, every example is hard.
    "evaluate.locate": {"located"},
    "phases.": {"rules"},
}


@pytest.mark.slow
@pytest.mark.parametrize("key", MEANINGS)
def test_a_setting_changes_the_results_or_is_warned_of_or_is_refused(parent, key, tmp_path):
    value, (on_fork, on_replay) = MEANINGS[key]
    change = {key: value}
    assert outcome(plan, INDEX, change, parent.path) == ON_RESUME.get(key, REFUSED)
    assert outcome(planned_fork, parent, 10, change) == on_fork
    assert outcome(parent.model, 10, overrides=change) == on_replay
    if key in NEED_ANOTHER_MODEL:
        return

    with warnings.catch_warnings(action="ignore"):
        if on_replay != REFUSED:
            replayed = parent.replay("accuracy", [10], overrides=change).loss.item()
            recorded = parent.metrics.loss.sel(step=10).item()
            assert np.isclose(replayed, recorded, rtol=1e-5) == (on_replay == WARNS)
        if on_fork != REFUSED:
            fork = parent.fork(10, change, out=tmp_path, progress=False)
            expected = [kinds for start, kinds in CHANGES.items() if key.startswith(start)][-1]
            assert differences(fork, parent) == (expected if on_fork == ACTS else set())


KEY = jax.random.key(7)


class Tilted(jaxattn.Encoding):
    start: float = 0.1
    gain: jaxattn.Traced[Annotated[float, Field(le=0.1)]] = 0.1  # As a float32, it is above 0.1.

    def init_bias(self, key, geometry):
        return {"slope": jnp.float32(self.start)}

    def bias(self, params, queries, pairs, geometry):
        return self.gain * params["slope"] * pairs.key[:, None] * jax.random.uniform(KEY)


@pytest.mark.slow
def test_the_settings_of_own_classes_and_of_other_tasks_are_judged_too(tmp_path):
    task = {"name": "copy", "scale": 2, "test_scales": [3]}
    changes = {"task": task, "model.position": Tilted(), "train.steps": 2}
    run = train_index(tmp_path, changes)
    run.model(2, overrides={"model.position.gain": 0.05, "task.test_scales": [4]})
    for key in ("model.position.start", "task.scale", "task.width"):
        with pytest.warns(UserWarning, match=rf"{key}=3(\.0)? has no effect"):
            run.model(2, overrides={key: 3})
    with pytest.warns(UserWarning, match="model.dropout=0.5 has no effect"):
        run.replay("accuracy", [2], overrides={"model.dropout": 0.5})


@pytest.mark.slow
def test_seeds_that_cannot_differ_are_not_counted_without_a_word(tmp_path):
    run = train_index(tmp_path / "run", {"data_seed": 7})
    with pytest.warns(UserWarning) as said:
        fork = run.fork(10, {"sweep.seed": [1, 2, 3]}, out=tmp_path / "fork", progress=False)
    assert "seed=1 has no effect" in str(said[0].message) and "data_seed" in str(said[0].message)
    with pytest.warns(UserWarning, match=r"Members \[0, 1, 2\] have the same weights, so seed"):
        fork.transitions()


@pytest.mark.slow
def test_members_that_have_yet_to_part_are_no_twins(tmp_path):
    late = {"train.schedule": "cosine", "train.warmup_steps": 256, "train.steps": 260}
    run = train_index(tmp_path, late | {"sweep.train.final_rate_ratio": [0, 1]})
    for last in tmp_path.glob("groups/*/0000257-*"):
        shutil.rmtree(last)
    assert run.steps[-1] == 256 and outcome(run.transitions) == ACTS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"evaluate.probes": [{"name": "scores", "examples": 10_000}]}, "examples=10000.*only 48"),
        ({"evaluate.probes": [{"name": "weight_norms", "examples": 2}]}, "examples has no effect"),
        ({"sweep.train.learning_rate": [0.02, 0.02000000001]}, "the same number in float32"),
        ({"model.mlp_gate": True}, "model.mlp_gate has no effect with mlp_width=0"),
        ({"train.final_rate_ratio": 0.1}, "no effect with schedule=constant"),
    ],
)
def test_a_new_run_is_warned_before_it_trains(changes, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        plan(INDEX, changes, tmp_path)


def test_a_setting_that_acts_in_some_member_is_not_warned_of(tmp_path):
    changes = {"model.mlp_gate": True, "sweep.model.mlp_width": [0, 8]}
    assert outcome(plan, INDEX, changes, tmp_path) == ACTS


def test_a_replay_is_warned_of_too_few_examples(parent):
    with pytest.warns(UserWarning, match="examples=10000.*only 48"):
        parent.replay(Accuracy(examples=10_000), [0])


def test_a_number_that_float32_rounds_out_of_range_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"beta2: 0.99999999 is 1.0 in float32"):
        train_index(tmp_path, {"train.optimizer.beta2": 0.99999999})


@pytest.mark.slow
def test_a_shorter_fork_keeps_its_parents_rates_and_a_longer_one_is_refused(tmp_path):
    run = train_index(tmp_path / "run", {"train.schedule": "cosine"})
    for steps in (12, 20):
        fork = run.fork(8, {"train.steps": steps}, out=tmp_path / "short", progress=False)
        np.testing.assert_equal(fork.params(steps), run.params(steps))
    sooner = {"train.steps": 12, "train.decay_steps": 12}
    assert outcome(planned_fork, run, 8, sooner) == ACTS
    with pytest.raises(InputError, match=r"train\.decay_steps"):
        run.fork(8, {"train.steps": 30}, out=tmp_path / "long", progress=False)


@pytest.mark.slow
def test_a_fork_and_a_replay_at_another_length_have_the_trained_angles(tmp_path):
    angle = {"model.position.base": None, "model.position.base_angle": 1}
    run, longer = train_index(tmp_path / "run", angle), {"task.extra_tokens": 3}
    run.fork(10, longer, out=tmp_path / "fork", progress=False)
    fork = jaxattn.open_run(tmp_path / "fork")
    again = fork.fork(15, {"task.extra_tokens": 5}, out=tmp_path / "again", progress=False)
    replayed = run.replay("accuracy", [10], overrides=longer)
    np.testing.assert_allclose(fork.metrics.loss.sel(step=10), replayed.loss[0], rtol=1e-5)
    for one in (fork, again):
        np.testing.assert_allclose(one.replay("plane_scores", [20]).plane_angle, np.pi / 3, 1e-6)
    stretched = run.replay("plane_scores", [10], overrides=longer | {"trained_lengths": None})
    np.testing.assert_allclose(stretched.plane_angle, np.pi / 6, 1e-6)


@pytest.mark.slow
def test_muon_orthogonalises_the_matrices_of_the_pair_block(tmp_path):
    changes = {"sweep": None, "train.steps": 1, "train.batch": 64, "evaluate.probes": []}
    changes |= {"train.optimizer": "muon", "train.learning_rate": 0.01, "evaluate.examples": 8}
    run = jaxattn.train("pairs", changes, tmp_path, progress=False)
    before, after = (flatten(run.params(step)) for step in (0, 1))
    for name in ("query_key", "value"):
        strengths = np.linalg.svd((after[name] - before[name]) / 0.01, compute_uv=False)
        assert 0.6 < strengths[3] <= strengths[0] < 1.3


@pytest.mark.slow
def test_an_optimiser_whose_state_no_longer_fits_starts_afresh(tmp_path):
    changes = {"sweep": None, "train.steps": 4, "train.batch": 16, "evaluate.probes": []}
    run = jaxattn.train(
        "pairs", changes | {"evaluate.examples": 8}, tmp_path / "run", progress=False
    )
    with pytest.warns(UserWarning, match="starts afresh"):
        fork = run.fork(0, {"train.optimizer.memory": 3}, out=tmp_path / "fork", progress=False)
    np.testing.assert_allclose(fork.params(2)["value"], run.params(2)["value"], atol=1e-4)


def test_a_gpu_without_the_option_for_determinism_is_warned_of(monkeypatch):
    monkeypatch.setattr(compiling, "GPU_OPTIONS", {"xla_gpu_renamed": True})
    with pytest.warns(UserWarning, match="does not know xla_gpu_renamed"):
        assert compiling.Compiled(abs, 1.0)._options(SimpleNamespace(platform="gpu")) == {}
