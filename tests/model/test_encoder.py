"""Attention that sees both ways, under each encoding: its logits, head scores and patching."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from my_lab import Largest
from scipy.special import softmax
from support import random_model, random_tokens

import jaxattn
from jaxattn import Edit, Example, InputError
from jaxattn.positions import APE, IPE, LBPE, RPE, T5, ALiBi, NoEncoding, RoPE, Sinusoidal
from jaxattn.probes import Patch, Scores
from jaxattn.tasks import Recall

ENCODINGS = [APE(), LBPE(), ALiBi(), T5(buckets=4, max_distance=6), NoEncoding(), Sinusoidal()]
SLOW = [pytest.param(encoding, marks=pytest.mark.slow) for encoding in ENCODINGS]
EACH = [RoPE(base=9), RPE(), *SLOW]
PADDING = 11


def encoder(encoding, **settings):
    model = random_model(position=encoding, causal=False, **settings)
    signature = replace(model.signature, vocabulary_size=12, padding_token=PADDING)
    table = jax.random.normal(jax.random.key(1), (12, 16))
    return replace(
        model, signature=signature, params=model.params | {"tokens": {"embedding": table}}
    )


@pytest.mark.parametrize("encoding", EACH)
def test_an_encoder_reads_later_tokens_and_no_padding(encoding):
    model = encoder(encoding)
    tokens = np.array(random_tokens(1)[0])
    padded = np.where(np.arange(7) < 5, tokens, PADDING)
    logits, activations = model(np.stack([tokens, padded]))
    assert activations["layer_0.pattern"][0].min() > 0
    np.testing.assert_allclose(logits[1, :5], model(tokens[:5]).logits, atol=1e-5)
    assert abs(logits[0, 0] - logits[1, 0]).max() > 1e-3


@pytest.mark.parametrize("encoding", [RoPE(base=9), RPE(), T5(buckets=4, max_distance=6), ALiBi()])
def test_a_relative_encoding_goes_by_the_signed_offset(encoding):
    logits = encoder(encoding)(np.full(7, 3)).activations["layer_0.logits"][0]
    np.testing.assert_allclose(logits[1:, 1:], logits[:-1, :-1], atol=1e-5)
    assert np.allclose(logits, logits.T, atol=1e-5) == isinstance(encoding, ALiBi)


def literal_scores(model, tokens, query, layer):
    """Swap each pair of the other real slots in a layer's input, and run it again."""
    slots = [at for at in np.flatnonzero(tokens != PADDING) if at != query]
    pairs = np.array([(query, query), *itertools.combinations(slots, 2)])
    orders = np.tile(np.arange(7), (len(pairs), 1))
    np.put_along_axis(orders, pairs, pairs[:, ::-1], axis=1)
    activations = jax.device_get(model(tokens).activations)
    site = f"layer_{layer}.input"
    fixed = activations.get("position_embedding", 0)
    swapped = Edit(site, (activations[site] - fixed)[orders] + fixed)
    reruns = model(np.tile(tokens, (len(pairs), 1)), edits=[swapped]).activations
    rows = np.float64(reruns[f"layer_{layer}.pattern"])[:, :, query]
    before = rows[0][:, pairs[1:]].swapaxes(0, 1)
    after = np.take_along_axis(rows[1:], pairs[1:, None], axis=2)
    weights = softmax(abs(before[..., 0] - before[..., 1]) / 0.1, axis=0)
    sizes = np.linalg.norm(before, axis=-1) * np.linalg.norm(after, axis=-1)
    positional = weights * (after * before).sum(-1) / sizes
    symbolic = weights * (after * before[..., ::-1]).sum(-1) / sizes
    return positional.sum(0), symbolic.sum(0)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", EACH)
def test_scores_equal_literal_swaps_on_both_sides_of_the_query(encoding):
    model = encoder(encoding)
    queries = np.array([0, 3])
    tokens = np.where(np.arange(7) < np.array([[7], [6]]), random_tokens(2), PADDING)
    examples = Example(tokens, tokens % 5, np.arange(7) == queries[:, None])
    found = jax.jit(lambda: Scores(temperature=0.1, shuffles=0)(model, Largest(), examples))()
    for layer in range(2):
        literal = [
            literal_scores(model, row, query, layer)
            for row, query in zip(tokens, queries, strict=True)
        ]
        closed = [found[name].values[layer] for name in ("positional", "symbolic")]
        np.testing.assert_allclose(closed, np.mean(literal, axis=0), atol=1e-4)


@pytest.mark.slow
def test_the_ideal_encoding_needs_a_relation_that_looks_ahead():
    with pytest.raises(InputError, match="keys that follow their query"):
        random_model(position=IPE(), causal=False)
    relation = jaxattn.positions.Relation(lambda query, key: key == query + 1, 2, causal=False)
    architecture = jaxattn.Transformer(layers=1, causal=False, position=IPE())
    signature = jaxattn.Signature(2, 2, (4,), relation)
    model = jaxattn.Model.init(architecture, signature, jax.random.key(0))
    logits = np.asarray(model([0, 0, 0, 0]).activations["layer_0.logits"][0])
    np.testing.assert_array_equal(~np.isclose(logits, logits[0, 0]), np.eye(4, k=1))


@pytest.mark.slow
@pytest.mark.parametrize("causal", [True, False])
def test_only_in_an_encoder_does_patching_find_the_query_at_an_earlier_position(causal):
    task = Recall(pairs=2, items=4, labels=4)
    architecture = jaxattn.Transformer(layers=2, causal=causal)
    model = jaxattn.Model.init(architecture, jaxattn.Signature(8, 4, (5,)), jax.random.key(0))
    probe = Patch(site="input", counterfactual="query", by="position")
    effects = probe(model, task, task.batch(jax.random.key(0), 16))["patch_effect"].values
    np.testing.assert_allclose(effects[0, :-1], 0, atol=1e-6)
    assert (abs(effects[1, :-1]).max() > 1e-4) != causal
