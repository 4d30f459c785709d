"""Attention without a softmax, against literal formulas and literal swaps."""

import itertools
from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from my_lab import Largest
from support import mostly_slow, random_model, random_tokens

import jaxattn
from jaxattn import Edit, Example, InputError, probes
from jaxattn.model.forward import current_pass
from jaxattn.training.penalties import Entropy
from jaxattn.training.steering import Bias, steered

TOKENS = random_tokens(batch=3, length=7)
EXAMPLES = Example(jnp.asarray(TOKENS), jnp.zeros((3, 1), int), jnp.ones((3, 1), bool))


class AboveTheMean(jaxattn.AttentionFunction):
    """Each weight depends on all the logits, and not through a common factor."""

    def weights(self, logits, visible):
        mean = logits.sum(axis=-1, keepdims=True) / visible.sum(axis=-1, keepdims=True)
        return jnp.tanh(logits - mean)


@pytest.mark.parametrize(
    ("function", "formula"),
    [("linear", lambda z: z), ({"name": "sigmoid", "bias": -1}, lambda z: 1 / (1 + np.exp(1 - z)))],
)
def test_weights_follow_their_formula(function, formula):
    sites = jax.jit(lambda model: model(TOKENS))(random_model(attention=function)).activations
    expected = np.tril(formula(np.asarray(sites["layer_1.logits"])))
    np.testing.assert_allclose(sites["layer_1.pattern"], expected, atol=1e-5)


def test_a_function_of_ones_own_cannot_see_the_future():
    model = random_model(attention=AboveTheMean())
    changed = np.concatenate([TOKENS[:, :4], TOKENS[::-1, 4:]], axis=1)
    np.testing.assert_allclose(model(changed).logits[:, :4], model(TOKENS).logits[:, :4], atol=1e-5)


def literal_scores(model, layer, level, edges, temperature=0.3):
    """Swap each pair of blocks, run the model again, and take the cosines."""
    site = f"layer_{layer}"
    sites = model(TOKENS).activations
    positions = sites.get("position_embedding", 0)
    blocks = [list(range(start, end)) for start, end in itertools.pairwise(edges)]

    @jax.jit
    def weights(order):
        if level == "input":
            return model(jnp.asarray(TOKENS)[:, order]).activations[f"{site}.pattern"][:, :, -1]
        moved = (sites[f"{site}.input"] - positions)[:, order] + positions
        output = model(TOKENS, edits=[Edit(f"{site}.input", moved)])
        return output.activations[f"{site}.pattern"][:, :, -1]

    def means(arranged, first, second):
        order = np.array([*itertools.chain(*arranged), 6])
        row = np.asarray(weights(order), float)
        return np.stack([row[..., np.isin(order, one)].mean(-1) for one in (first, second)], -1)

    def cosine(one, other):
        norms = np.linalg.norm(one, axis=-1) * np.linalg.norm(other, axis=-1)
        return (one * other).sum(-1) / norms

    gaps, positional, symbolic = [], [], []
    for i, j in itertools.combinations(range(len(blocks)), 2):
        swapped = list(blocks)
        swapped[i], swapped[j] = blocks[j], blocks[i]
        before = means(blocks, blocks[i], blocks[j])
        after = means(swapped, blocks[j], blocks[i])
        gaps.append(abs(before[..., 0] - before[..., 1]))
        positional.append(cosine(before, after))
        symbolic.append(cosine(before[..., ::-1], after))
    shares = np.asarray(jax.nn.softmax(np.array(gaps) / temperature, axis=0))
    return [(shares * scores).sum(0).mean(0) for scores in (positional, symbolic)]


def assert_literal(model, layers, level="layer", sizes=(1,) * 6):
    block_size = 1 if len(sizes) == 6 else sizes
    probe = probes.Scores(temperature=0.3, level=level, block_size=block_size, shuffles=0)
    found = jax.jit(lambda: probe.of(model, EXAMPLES))()
    for layer in layers:
        expected = literal_scores(model, layer, level, np.cumsum([0, *sizes]))
        scores = [found[name].values[layer] for name in ("positional", "symbolic")]
        np.testing.assert_allclose(scores, expected, atol=2e-4)
    return found


@pytest.mark.parametrize(
    ("function", "level", "sizes", "position"),
    mostly_slow(
        [
            (function, *case)
            for case in [
                ("layer", (1,) * 6, "rope"),
                ("layer", (1, 3, 2), "ape"),
                ("input", (2, 1, 3), "rpe"),
            ]
            for function in ("linear", AboveTheMean(), "sigmoid", "softmax")
        ],
        quick=(0,),
    ),
)
def test_scores_equal_a_literal_swap_and_rerun(function, level, sizes, position):
    model = random_model(attention=function, position=position)
    found = assert_literal(model, range(model.architecture.layers), level, sizes)
    assert ("entropy" in found) == (function == "softmax")
    assert (abs(found["swappable_attention"].values - 0.5) <= 0.5).all()


class Squared(jaxattn.Attention):
    """It declares the sites, and weighs the keys in its own code."""

    def __call__(self, hidden):
        current_pass().attentions.append(self)
        at = jnp.arange(hidden.shape[1])
        queries = jaxattn.site("layer_0.rotated_query", self.rotate(self.query(hidden), at))
        keys = self.rotate(jaxattn.site("layer_0.key", self.key(hidden)), at)
        keys = jaxattn.site("layer_0.rotated_key", keys)
        products = jnp.einsum("bqhf,bkhf->bhqk", queries, keys)
        logits = self.logits(products, queries, jaxattn.positions.Pairs.of(at, at))
        logits = jaxattn.site("layer_0.logits", logits)
        pattern = jaxattn.site("layer_0.pattern", jnp.tril(logits**2))
        return jnp.einsum("bhqk,bkhf->bqhf", pattern, self.value(hidden)).reshape(hidden.shape)


class SquaredNetwork(nn.Module):
    signature: jaxattn.Signature

    @nn.compact
    def __call__(self, tokens):
        embedded = nn.Embed(self.signature.vocabulary_size, 8)(tokens)
        attention = Squared(jaxattn.positions.RoPE(), self.signature.geometry(8, heads=2))
        attended = attention(jaxattn.site("layer_0.input", embedded))
        return nn.Dense(self.signature.output_size)(attended)


class WithSquares(jaxattn.Architecture):
    def module(self, signature):
        return SquaredNetwork(signature)


@pytest.mark.slow
def test_a_subclass_is_scored_by_its_own_weights():
    model = jaxattn.Model.init(WithSquares(), random_model().signature, jax.random.key(0))
    assert "entropy" not in assert_literal(model, [0])


@pytest.mark.slow
@pytest.mark.parametrize("function", ["linear", AboveTheMean()])
def test_a_padded_example_is_scored_as_it_is_alone(function):
    model = random_model(attention=function)
    probe = probes.Scores(temperature=0.3, block_size=2, shuffles=0)
    mask = jnp.array([[True, False]] * 3)
    padded = probe.of(model, Example(EXAMPLES.tokens, jnp.zeros((3, 2), int), mask))
    alone = probe.of(model, replace(EXAMPLES, tokens=EXAMPLES.tokens[:, :6]))
    for name, result in alone.items():
        np.testing.assert_allclose(padded[name].values, result.values, atol=1e-4)


@pytest.mark.slow
def test_shares_of_attention_are_of_the_absolute_weights():
    model = random_model(attention="linear")
    weights = abs(np.asarray(model(TOKENS).activations["layer_0.pattern"]))
    expected = np.diagonal(weights / weights.sum(-1, keepdims=True), -1, 2, 3).mean((0, 2))
    found = probes.PreviousToken()(model, Largest(), EXAMPLES)["previous_token"]
    np.testing.assert_allclose(found.values[0], expected, atol=1e-5)
    with pytest.raises(InputError, match="needs attention weights that are a distribution"):
        Entropy(weight=1).value(model, model(TOKENS).activations, EXAMPLES, jnp.int32(0))


@pytest.mark.slow
def test_a_bias_at_several_offsets_goes_through_the_function():
    model = random_model(attention="linear")
    bias = Bias(heads=[[0, 1]], offset=[2, 3], strength=0.5)
    before, after = (
        one(EXAMPLES).activations["layer_0.pattern"]
        for one in (model, steered(model, [bias], Largest(), 0))
    )
    expected = np.zeros(before.shape)
    expected[:, 1] = 0.5 * (np.eye(7, k=-2) + np.eye(7, k=-3))
    np.testing.assert_allclose(after - before, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("function", ["linear", "sigmoid"])
def test_edges_add_up_to_the_true_change(function):
    task = jaxattn.tasks.WindowSum(length=3)
    signature = jaxattn.Signature(len(task.vocabulary), len(task.outputs), (6,))
    architecture = jaxattn.Transformer(layers=1, width=8, attention=function)
    model = jaxattn.Model.init(architecture, signature, jax.random.key(0))
    examples = task.batch(jax.random.key(1), 32)
    found = jax.jit(lambda: probes.Edges(metric="loss", points=81)(model, task, examples))()
    gap = found["edge_gap"].values
    assert abs(gap) > 1e-3
    np.testing.assert_allclose(found["edge_gap_estimate"].values, gap, rtol=0.02, atol=1e-4)


@pytest.mark.slow
def test_a_bias_toward_the_window_ends_the_plateau_and_a_placebo_does_not(tmp_path):
    changes = {
        "train.steps": 500,
        "train.steering": [{"name": "bias", "heads": [[0, 0]], "strength": 4, "stop": 200}],
        "sweep.train.steering.0.offset": [[8, 9], [3, 4]],
        "checkpoint.every": 100,
    }
    run = jaxattn.train("window-sum", changes, tmp_path, progress=False)
    aimed, placebo = run.phases()
    assert aimed.outcome == "systematic" and placebo.last_results["accuracy"] < 0.1
    assert aimed.last_scores[0].positional > 0.9 and "no entropy" in run.metrics.left_out
