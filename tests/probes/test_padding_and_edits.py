"""Every probe reads each example at its own query, and sees a model's edits."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from my_lab import Largest
from support import random_model, random_tokens

import jaxattn
from jaxattn import Edit, Example, InputError, probes
from jaxattn.positions import APE, RoPE
from jaxattn.probes.counterfactuals import other_examples

LENGTHS = np.array([7, 5, 6, 5, 7, 6, 5, 5])


def padded(blank, copies=1):
    """Examples of three lengths, each with one answer at its end, and then `blank`."""
    positions = np.arange(7)[None]
    lengths = np.tile(LENGTHS, copies)[:, None]
    tokens = np.where(positions < lengths, random_tokens(len(lengths)), blank)
    mask = (positions == lengths - 1)[:, -3:]
    answer = mask * (np.arange(len(lengths)) % 5)[:, None]
    return jax.tree.map(jnp.asarray, Example(tokens, answer, mask))


def cut(examples, row, length):
    answer = examples.answer[row : row + 1].sum(axis=1, keepdims=True)
    return Example(examples.tokens[row : row + 1, :length], answer, jnp.ones((1, 1), bool))


def measuring(probe, model):
    jitted = jax.jit(lambda examples: probe(model, Largest(), examples))
    return lambda examples: {k: np.asarray(got.values) for k, got in jitted(examples).items()}


class Logarithmic(jaxattn.Encoding):
    """NaN for a key after the query, which attention never sees."""

    def bias(self, params, queries, pairs, geometry):
        return -jnp.log1p(pairs.query - pairs.key)[:, None]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("probe", "settings"),
    [
        (probes.Scores(temperature=0.1), {"position": Logarithmic(), "windows": (None, 4)}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (probes.Scores(temperature=0.1, block_size=2, query=-1), {"position": APE()}),
                (probes.Scores(temperature=0.1, block_size=3, level="input"), {}),
                (probes.Scores(temperature=0.1, query=-2, fixed_prefix=1), {"position": "rpe"}),
                (probes.PlaneScores(temperature=0.1), {"position": RoPE(base=9, planes=3)}),
                (probes.Discrepancy(), {"attend_to_self": False}),
            ]
        ),
    ],
)
def test_a_padded_batch_gives_the_mean_over_its_examples_cut_to_length(probe, settings):
    measure = measuring(probe, random_model(**settings))
    examples = padded(0)
    alone = [measure(cut(examples, row, length)) for row, length in enumerate(LENGTHS)]
    for name, values in measure(examples).items():
        if name == "clearance":  # It is worked out from the means.
            continue
        summed_up = np.min if name.startswith("worst") else np.mean
        expected = summed_up([results[name] for results in alone], axis=0)
        np.testing.assert_allclose(values, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"query": 5}, {"fixed_prefix": 3}])
def test_an_example_too_short_to_score_is_left_out(settings):
    measure = measuring(probes.Scores(**settings), random_model(layers=1))
    examples = padded(0)
    long_enough = measure(examples[np.flatnonzero(LENGTHS > 5)])
    np.testing.assert_allclose(measure(examples)["symbolic"], long_enough["symbolic"], atol=1e-5)


class FiveAnswers(Largest):
    @property
    def outputs(self):
        return tuple("01234")


SPECIAL = {
    "Answer": {"text": "1 2 3 4 5 6 7"},
    "AblateEdges": {"edges": [["L0H0", "readout"]]},
    "Subspace": {"rank": 2},
    "Patch": {"metric": "loss", "by": "position"},
}
# The first three read weights alone, and the fourth needs a model of its own.
WITHOUT_ACTIVATIONS = {"HeadWeights", "Labels", "WeightNorms", "PairSolution", "Labelled", "Probe"}
EVERY_PROBE = [
    getattr(probes, name)(**SPECIAL.get(name, {}))
    for name in sorted({*probes.__all__} - WITHOUT_ACTIVATIONS)
] + [probes.Ablate(source="resample", by="position", site="input")]


@pytest.mark.slow
@pytest.mark.parametrize("probe", EVERY_PROBE, ids=lambda probe: probe.name)
def test_a_probe_ignores_padding_and_sees_an_edit_of_every_position(probe):
    model = random_model(layers=1)
    task = FiveAnswers()
    noise = np.random.default_rng(0).normal(size=(7, 16))

    @jax.jit
    def measure(examples, is_edited):
        edits = [Edit("layer_0.input", noise, is_edited)]
        if ".circuits." not in type(probe).__module__:  # Those need the stream to be a sum.
            edits.append(Edit("layer_0.output", noise, is_edited))
        found = probe(model.with_edits(*edits), task, examples)
        return {name: got.values for name, got in found.items()}

    def are_equal(first, second):
        return all(np.allclose(first[k], second[k], atol=1e-4, equal_nan=True) for k in first)

    copies = 16 if probe.name == "linear_probe" else 1  # An accuracy on 4 examples is too coarse.
    plain = measure(padded(0, copies), False)
    assert are_equal(plain, measure(padded(9, copies), False)) or probe.name == "patterns"
    assert not are_equal(plain, measure(padded(0, copies), np.ones((7, 1), bool)))


def test_the_default_role_and_concept_are_at_the_last_answer():
    examples = padded(0)
    roles = jax.vmap(Largest().roles)(examples)
    concepts = jax.vmap(Largest().concepts)(examples)
    assert roles["query"].argmax(axis=1).tolist() == (LENGTHS - 1).tolist()
    assert concepts["answer"].tolist() == [0, 1, 2, 3, 4, 0, 1, 2]


def test_the_other_example_is_the_next_of_the_same_length():
    examples = padded(0)[:5]
    partners = other_examples(examples)
    assert partners.tokens.tolist() == examples.tokens[np.array([4, 3, 2, 1, 0])].tolist()
    assert partners.mask.any(axis=1).tolist() == [True, True, False, True, True]


@pytest.mark.slow
def test_an_untrained_model_has_no_answer_to_read_at_the_query_of_copy():
    task = jaxattn.tasks.Copy()
    signature = replace(random_model().signature, vocabulary_size=16, output_size=10)
    model = jaxattn.Model.init(jaxattn.Transformer(layers=1), signature, jax.random.key(0))
    found = jax.jit(
        lambda key: probes.LinearProbe()(model, task, task.batch(key, 512, held_out=True))
    )
    assert found(jax.random.key(1))["probe_accuracy"].values[0] < 0.25  # Guessing gets 0.1.


@pytest.mark.parametrize("probe", [probes.PreviousToken(), probes.Induction()], ids=repr)
@pytest.mark.parametrize(
    "settings", [{"windows": (None, 3), "attend_to_self": False}, {"causal": False}], ids=str
)
def test_a_head_with_uniform_attention_scores_its_baseline(probe, settings):
    model = random_model(key_gain=0, **settings)  # All keys are zero, and so are all logits.
    signature = replace(model.signature, padding_token=10)
    found = measuring(probe, replace(model, signature=signature))(padded(10))
    baseline = found[f"{probe.name}_uniform"]
    assert (baseline > 0).all()
    for head in range(2):
        np.testing.assert_allclose(found[probe.name][:, head], baseline, atol=1e-6)


def test_the_previous_token_baseline_is_a_mean_over_the_queries_before_the_padding():
    found = measuring(probes.PreviousToken(), random_model(layers=1))(padded(0))
    shares = [1 / (query + 1) for length in LENGTHS for query in range(1, length)]
    np.testing.assert_allclose(found["previous_token_uniform"], [np.mean(shares)], atol=1e-6)


def test_discrepancy_counts_only_the_keys_in_the_window():
    model = random_model(layers=1, windows=(3,))
    tokens = random_tokens(4)
    seen = np.sort(model(tokens).activations["layer_0.logits"][:, :, -1, -3:])
    found = measuring(probes.Discrepancy(), model)(Example(tokens, tokens[:, -1:]))
    np.testing.assert_allclose(
        found["discrepancy"][0], np.mean(seen[..., 2] - seen[..., 1], 0), 1e-4
    )


def test_an_edit_for_each_example_is_refused_where_examples_are_reordered():
    model = random_model().with_edits(Edit("embedding", np.zeros((8, 7, 16))))
    examples = replace(padded(0), strata={"length": jnp.asarray(LENGTHS)})
    with pytest.raises(InputError, match="alike for all examples"):
        probes.Ablate(where="length<7")(model, Largest(), examples)


def test_logits_that_overflow_are_no_answer():
    model = random_model(layers=1).with_edits(Edit("final", np.nan))
    tokens = random_tokens()
    examples = Example(tokens, jnp.zeros((3, 1), int), jnp.ones((3, 1), bool))
    assert measuring(probes.Accuracy(), model)(examples)["accuracy"] == 0
