"""Interventions, on hand-built heads whose answer is known and against a loop of plain edits."""

import itertools
import re
from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from my_lab import Largest
from scipy.stats import ttest_rel
from support import assert_same_bits, mostly_slow, random_model, random_tokens, train

import jaxattn
from jaxattn import Edit, InputError, Transformer, report, theory
from jaxattn.probes import Ablate, LinearProbe, Patch, Subspace
from jaxattn.probes.counterfactuals import counterfactuals_of, map_over_examples
from jaxattn.probes.linear import fit
from jaxattn.probes.noise import clear_gap
from jaxattn.tasks import Binding, Index
from jaxattn.training.step.batches import signature_of


class Marked(Index):
    """Index, with its answer's slot as a role and a counterfactual that changes only that."""

    def roles(self, example):
        at = jnp.arange(self.length + 1) == example.strata["answer_position"]
        return {"answer": at, "others": ~at}

    def counterfactuals(self, example, key):
        new = (example.answer[0] + 1) % self.symbols
        tokens = example.tokens.at[example.strata["answer_position"]].set(new)
        return {"symbol": replace(example, tokens=tokens, answer=new)}


INDEX, BINDING = Marked(length=6, symbols=4), Binding(lines=4, variables=5, depth=2)
HEAD = theory.index_head(INDEX)


def draw(task, count=128):
    return jax.jit(lambda key: task.batch(key, count))(jax.random.key(0))


SYMBOLS, PROGRAMS = draw(INDEX), draw(BINDING, 32)
RANDOM = jaxattn.Model.init(
    Transformer(layers=2, width=8), signature_of(BINDING), jax.random.key(0)
)


def measured(probe, model=HEAD, task=INDEX, examples=SYMBOLS):
    found = jax.jit(lambda examples: probe(model, task, examples))(examples)
    return xr.Dataset(
        {
            name: xr.DataArray(got.values, [(dim, list(labels)) for dim, labels in got.axes])
            for name, got in found.items()
        }
    )


def test_the_hand_built_head_carries_the_answer_in_its_value_at_the_answers_slot():
    found = measured(Patch(site="value", by="role")).squeeze()
    assert found.role.values.tolist() == ["answer", "others"]
    np.testing.assert_allclose(found.patch_effect, [2, 0], atol=1e-5)  # One-hot logits swap.
    np.testing.assert_allclose(found.patch_normalised, [1, 0], atol=1e-5)
    assert found.patch_moved.values.tolist() == [1, 0] and found.unpatched_moved == 0

    # Its keys are all alike, and so is its pattern whatever the symbols.
    assert abs(measured(Patch(site="key", by="position")).patch_effect).max() < 1e-5
    only = Patch(site="embedding", where="answer_position==2")
    assert measured(only).patch_moved.values.ravel().tolist() == [0, 0, 1, 0, 0, 0, 0]


def test_a_swap_within_a_subspace_moves_only_what_lies_in_it():
    spanning = [[1, 1, 0, 0], [2, 0, 0, 0]]  # Symbols 0 and 1, by vectors that are not orthonormal.
    effect = measured(Patch(subspace=spanning)).patch_effect.item()
    # The old symbol's logit falls by 1 if it is 0 or 1, and the new one's rises if that is.
    old = np.asarray(SYMBOLS.answer)
    assert effect == pytest.approx(np.mean(old < 2) + np.mean((old + 1) % 4 < 2), abs=1e-5)


def test_ablating_the_hand_built_head_leaves_what_each_source_implies():
    answers = np.asarray(SYMBOLS.answer[:, 0])
    expected = {
        "zero": np.mean(answers == 0),
        "mean": np.bincount(answers).max() / 128,
        "resample": np.mean(answers == np.roll(answers, -1)),
    }
    for source, accuracy in expected.items():
        found = measured(Ablate(source=source, metric="accuracy")).squeeze()
        assert (found.unablated_accuracy, found.ablation_accuracy) == (1, accuracy)
        assert (found.ablation_effect, found.ablation_normalised) == (accuracy - 1, 1)


@pytest.mark.parametrize("site", mostly_slow(["head_output", "pattern", "rotated_key", "input"]))
def test_a_map_equals_a_loop_of_edits(site):
    by = ("role",) if site == "input" else ("head", "role")
    found = measured(Patch(site=site, by=by), RANDOM, BINDING, PROGRAMS).patch_effect
    changed, roles = (
        counterfactuals_of(BINDING, PROGRAMS, None),
        map_over_examples(BINDING.roles, PROGRAMS),
    )
    source, rows = RANDOM(changed).activations, np.arange(32)

    @jax.jit
    def difference(edits):
        logits = RANDOM(PROGRAMS, edits=edits).logits[:, -1]
        return logits[rows, changed.answer[:, 0]] - logits[rows, PROGRAMS.answer[:, 0]]

    for layer, (role, at) in itertools.product(range(2), roles.items()):
        name = f"layer_{layer}.{site}"
        mask = np.zeros(source[name].shape, bool)
        (mask[:, 1] if site == "pattern" else mask if site == "input" else mask[:, :, 1])[at] = True
        effects = difference([Edit(name, source[name], mask)]) - difference([])
        got = found.sel(layer=layer, role=role).isel(head=1, missing_dims="ignore")
        np.testing.assert_allclose(got, effects[at.any(axis=1)].mean(), atol=1e-5)


def test_a_gap_is_clear_from_three_standard_errors():
    draws = np.random.default_rng(0)
    before = draws.normal(size=(200, 16))
    after = before + draws.normal(0.8, 1, (200, 16))
    counts = np.arange(16) < 12
    gaps = jax.vmap(clear_gap, (0, 0, None))(*map(jnp.asarray, (before, after, counts)))
    is_clear = abs(ttest_rel(after[:, :12], before[:, :12], axis=1).statistic) > 3
    assert 50 < is_clear.sum() < 150
    expected = np.where(is_clear, (after - before)[:, :12].mean(axis=1), np.nan)
    np.testing.assert_allclose(gaps, expected, atol=1e-5)


@pytest.mark.parametrize(("after", "gap"), [(12.0, 2), (10.0, np.nan), (10.000002, np.nan)])
def test_one_examples_gap_need_only_exceed_rounding(after, gap):
    found = clear_gap(jnp.array([10.0]), jnp.array([after]), jnp.array([True]))
    np.testing.assert_equal(float(found), gap)


def test_an_untrained_model_has_effects_and_no_normalised_ones():
    found = measured(Patch(site="layer_1.head_output"), RANDOM, BINDING, PROGRAMS)
    assert found.patch_gap != 0 and found.patch_effect.notnull().all()
    assert found.patch_normalised.isnull().all()


def test_an_example_is_not_ablated_by_its_own_mean():
    found = measured(Ablate(), examples=SYMBOLS[:1])
    assert found.ablation_examples == 0 and found.ablation_accuracy.isnull().all()


def test_a_metric_of_ones_own():
    class NewLogit(Patch):
        def per_example(self, task, logits, examples, targets):
            return jnp.take_along_axis(logits[:, 0], targets.answer, axis=1)[:, 0]

    assert measured(NewLogit()).patch_effect.item() == pytest.approx(1, abs=1e-5)


def test_the_subspace_of_a_planted_concept_is_found_and_carries_the_answer():
    found = measured(Subspace(rank=3, site="attention_output")).squeeze()
    planted = np.zeros((8, 8))
    planted[:4, :4] = np.eye(4) - 1 / 4  # The head writes one-hot symbols to the first features.
    basis = found.subspace_basis.values
    np.testing.assert_allclose(basis.T @ basis, planted, atol=0.05)
    assert (found.subspace_accuracy, found.subspace_moved, found.whole_moved) == (1, 1, 1)
    assert found.random_moved < 0.8
    assert len(report.plot_subspace(found, INDEX.vocabulary).axes[0].texts) == 4

    before_attention = measured(LinearProbe(site="input")).probe_accuracy.item()
    assert before_attention < 0.45 and measured(LinearProbe()).probe_accuracy.item() == 1


class LookUp(jaxattn.Architecture):
    """Each token has a vector, and the sign of its first feature is the answer."""

    def module(self, signature):
        return LookUpModule()


class LookUpModule(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        vectors = jaxattn.site("output", nn.Embed(512, 8, name="table")(tokens))
        return jnp.stack([-vectors[..., 0], vectors[..., 0]], axis=-1)


def test_a_subspaces_penalty_is_chosen_without_the_tested_examples():
    """The second feature tells the classes apart best, though it is faint and never read."""
    draws = np.random.default_rng(0)
    labels = draws.integers(0, 2, 512)
    table = draws.normal(0, 1, (512, 8))
    table[:, 0] = 2 * labels - 1 + draws.normal(0, 0.8, 512)
    table[:, 1] = 0.03 * (2 * labels - 1)
    signature = jaxattn.Signature(512, 2, (1,))
    model = jaxattn.Model(LookUp(), signature, {"table": {"embedding": np.float32(table)}})
    task = Index(length=6, symbols=2)

    def measuring(probe):
        jitted = jax.jit(lambda examples: probe(model, task, examples))

        def measure(answers):
            examples = jaxattn.Example(
                np.arange(512)[:, None], answers[:, None], np.ones((512, 1), bool)
            )
            return jaxattn.as_dataset(jitted(examples)).squeeze()

        return measure

    weak = measuring(Subspace(rank=1, penalty=1e-4))(labels)
    assert weak.subspace_accuracy > 0.95 and weak.subspace_moved < 0.3

    measure = measuring(Subspace(rank=1))
    chosen = measure(labels)
    assert chosen.subspace_penalty > 1e-4 and abs(chosen.subspace_basis[0]) > 0.9
    assert chosen.subspace_moved == pytest.approx(chosen.whole_moved.item(), abs=0.05)

    # With the tested labels inverted, a choice that looked at them would take the weakest.
    misled = measure(np.where(np.arange(512) % 2, 1 - labels, labels))
    assert misled.subspace_penalty == chosen.subspace_penalty and misled.subspace_moved < 0.3


def test_the_baseline_of_a_linear_probe_is_the_model_with_its_first_weights():
    architecture = Transformer(layers=1, width=8)
    key = jax.random.key(5)
    first = jaxattn.Model.init(architecture, signature_of(INDEX), key)
    silent = jax.tree.map(jnp.zeros_like, first)

    @jax.jit
    def accuracies(model):
        found = LinearProbe()(model, INDEX, SYMBOLS, init_key=key)
        return found["probe_accuracy"].values, found["probe_accuracy_untrained"].values

    at_first, baseline = accuracies(first)
    later, later_baseline = accuracies(silent)
    assert baseline == later_baseline == at_first > later


def test_examples_without_a_label_do_not_choose_the_components():
    draws = np.random.default_rng(0)
    labels = draws.integers(0, 2, 256)
    vectors = draws.normal(0, 0.1, (256, 4))
    vectors[:, 0] += labels
    labels[128:] = jaxattn.ABSTAIN
    vectors[128:, 1] *= 1000
    inputs = jnp.float32(vectors), jnp.asarray(labels[:, None])
    assert fit(*inputs, 2, 1, 1e-4).accuracy(*inputs) == 1


def test_a_subspace_has_no_more_directions_than_its_concept():
    found = measured(Subspace(rank=6, site="attention_output")).squeeze()
    assert found.subspace_rank == 3 and not found.subspace_basis[3:].any()


def test_a_loud_direction_does_not_hide_a_concept():
    draws = np.random.default_rng(0)
    labels, vectors = draws.integers(0, 4, 512), draws.normal(0, 0.1, (512, 16))
    vectors[np.arange(512), labels] += 1
    vectors[:, -1] *= 1000
    inputs = jnp.float32(vectors), jnp.asarray(labels[:, None])
    assert fit(*inputs, 4, None, 1e-4).accuracy(*inputs) == 1


def test_an_edit_within_a_subspace_keeps_what_earlier_edits_did():
    model, tokens, first = random_model(), random_tokens(), np.eye(16)[:, :1]
    edits = [Edit(f"layer_{layer}.output", 0.0, basis=first) for layer in range(2)]
    once, twice = (model(tokens, edits=edits[:n]).activations["layer_1.output"] for n in (1, 2))
    np.testing.assert_allclose(twice, once.at[..., 0].set(0), atol=1e-5)


def test_no_decomposition_is_batched_under_vmap():
    def measure(params):
        return Subspace(rank=3)(HEAD.with_params(params), INDEX, SYMBOLS)

    lowered = jax.jit(jax.vmap(measure)).lower(
        jax.tree.map(lambda x: np.stack([x, x]), HEAD.params)
    )
    assert set(re.findall(r'lapack.*num_batch_dims = "(\d)"', lowered.as_text())) == {"0"}


class Shorter(Marked):
    def counterfactuals(self, example, key):
        return {"cut": replace(example, tokens=example.tokens[1:])}


@pytest.mark.parametrize(
    ("probe", "task", "message"),
    [
        (Patch(site="head_outptu"), INDEX, "Did you mean 'head_output'"),
        (Patch(site="layer_1.output"), INDEX, "Unknown site"),
        (Patch(), Shorter(length=6, symbols=4), "give both the same length"),
        (Patch(counterfactual="root"), INDEX, "no counterfactual 'root'"),
        (Patch(site="input", by="head"), INDEX, "has no heads"),
        (Patch(at="answr"), INDEX, "Did you mean 'answer'"),
        (Ablate(where="depth>1"), INDEX, "no stratum 'depth'"),
        (Ablate(where="answer_position"), INDEX, "conditions such as"),
        (Ablate(subspace=[[1, 0]]), INDEX, "vectors of 4 numbers"),
        (LinearProbe(concept="state"), INDEX, "no concept 'state'"),
        (Subspace(rank=9), INDEX, "at most 8"),
    ],
)
def test_bad_interventions_are_refused(probe, task, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(lambda examples: probe(HEAD, task, examples), SYMBOLS)


@pytest.mark.slow
def test_replay_patches_any_task_from_other_examples(run):
    found = run.replay({"name": "patch", "site": "embedding", "by": []}, [0, 300], [1, 2])
    assert found.patch_effect.dims == ("member", "step", "layer")
    np.testing.assert_allclose(found.patch_normalised.sel(step=300), 1, atol=1e-4)
    assert (found.patch_effect / found.patch_gap).values == pytest.approx(1, abs=1e-4)
    assert (found.patch_gap.sel(step=300) > 5 * abs(found.patch_gap.sel(step=0))).all()
    assert report.plot_map(found.patch_effect.sel(layer=0)).axes[0].get_xlabel() == "step"


@pytest.mark.slow
def test_a_typed_input_gets_each_checkpoints_answer(run):
    found = run.replay({"name": "answer", "text": "1 7 3 0 2 ?"}, [300], [2]).squeeze()
    expected = jax.nn.softmax(run.model(300, 2)([1, 7, 3, 0, 2, 10]).logits[-1])
    np.testing.assert_allclose(found.probability, expected, atol=1e-5)
    with pytest.raises(InputError, match="no token '17'"):
        Largest().parse("17 ?")


@pytest.mark.slow
def test_a_fork_with_a_head_ablated_or_frozen(run, tmp_path):
    both = {"model.ablated_heads": [[0, 0]], "model.frozen_heads": [[0, 1]], "train.steps": 60}
    fork = run.fork(40, both, members=[1], out=tmp_path, progress=False)
    before, after = (fork.params(step)["layer_0"]["attention"] for step in (40, 60))
    for name in ("query", "key", "value", "output"):
        old, new = (
            np.split(one[name]["kernel"], 2, axis=int(name != "output")) for one in (before, after)
        )
        assert_same_bits(old[1], new[1])
        assert (old[0] != new[0]).all()
    heads = fork.model(60)(fork.examples.tokens[:4]).activations["layer_0.head_output"]
    assert not heads[:, :, 0].any() and heads[:, :, 1].all()
    with pytest.raises(InputError, match=r"no head \[1, 0\]"):
        train(tmp_path / "other", {"model.frozen_heads": [[1, 0]]})
