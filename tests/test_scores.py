import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from my_lab import Largest
from scipy.special import softmax
from scipy.stats import entropy
from support import random_model, random_tokens
from test_encodings import ENCODINGS

from jaxattn import Edit, Example, InputError
from jaxattn.positions import APE, RoPE
from jaxattn.probes import Scores
from jaxattn.probes.scores import swap_scores


def literal_scores(model, tokens, layer, temperature, query, prefix):
    """The published method: swap two hidden vectors, rerun the layer, compare the attention."""
    clean = jax.device_get(model(tokens).activations)
    fixed = model.params["position"]["table"] if isinstance(model.architecture.position, APE) else 0
    moving = np.asarray(clean[f"layer_{layer}.input"] - fixed)
    pairs = list(itertools.combinations(range(prefix, query), 2))
    swapped = np.stack([moving] * len(pairs))
    for row, (i, j) in enumerate(pairs):
        swapped[row, [i, j]] = moving[[j, i]]
    edit = Edit(f"layer_{layer}.input", swapped + np.asarray(fixed))
    reruns = model(jnp.stack([tokens] * len(pairs)), edits=[edit]).activations
    after = np.float64(reruns[f"layer_{layer}.pattern"])[:, :, query]

    def cosine(a, b):
        return a @ b / np.linalg.norm(a) / np.linalg.norm(b)

    scores = []
    for head, row in enumerate(np.float64(clean[f"layer_{layer}.pattern"])[:, query]):
        weights = softmax([abs(row[i] - row[j]) / temperature for i, j in pairs])
        cosines = [
            [cosine(moved[[i, j]], row[[i, j]]), cosine(moved[[i, j]], row[[j, i]])]
            for moved, (i, j) in zip(after[:, head], pairs, strict=True)
        ]
        scores.append(weights @ cosines)
    return np.array(scores)


def examples_of(tokens):
    return Example(tokens, tokens[:, -1:])


@pytest.mark.parametrize("encoding", ENCODINGS, ids=repr)
@pytest.mark.parametrize(("temperature", "query", "prefix"), [(1e-4, 6, 0), (0.1, 5, 1)])
def test_closed_form_equals_literal_swaps(encoding, temperature, query, prefix):
    model, tokens = random_model(position=encoding, mlp_width=8, key_heads=1), random_tokens(2)
    probe = Scores(temperature=temperature, query=query, fixed_prefix=prefix)
    got = probe(model, Largest(), examples_of(tokens))
    for layer in range(2):
        literal = [literal_scores(model, row, layer, temperature, query, prefix) for row in tokens]
        closed = np.stack([got[name].values[layer] for name in ("positional", "symbolic")], axis=1)
        np.testing.assert_allclose(closed, np.mean(literal, axis=0), atol=1e-4)


@pytest.mark.parametrize(("temperature", "low"), [(1e-4, 0.0135), (0.1, 0.0144), (1.0, 0.7441)])
def test_hand_built_heads_at_17_tokens(temperature, low):
    logits = jnp.zeros(17).at[3].set(5)
    attention, by_slot = jax.nn.softmax(logits)[:16], jnp.tile(logits[:16], (16, 1))
    uniform = swap_scores(jnp.zeros((16, 16)), jnp.full(16, 1 / 17), temperature)
    np.testing.assert_allclose(uniform, (1, 1), atol=1e-5)
    np.testing.assert_allclose(swap_scores(by_slot, attention, temperature), (1, low), atol=5e-5)
    np.testing.assert_allclose(swap_scores(by_slot.T, attention, temperature), (low, 1), atol=5e-5)


def test_huge_logits_stay_finite():
    by_slot = jnp.tile(jnp.array([0.0, 500, -500]), (3, 1))
    np.testing.assert_allclose(
        swap_scores(by_slot, jnp.array([0.0, 1, 0]), 1e-4), (1, 0), atol=1e-6
    )


def test_entropy_and_swappable_attention_over_several_batches():
    model, tokens = random_model(position=RoPE()), random_tokens(70)
    got = Scores(fixed_prefix=2)(model, Largest(), examples_of(tokens))
    rows = np.asarray(model(tokens).activations["layer_1.pattern"])[:, :, -1]
    np.testing.assert_allclose(got["entropy"].values[1], entropy(rows, axis=-1).mean(0), atol=1e-5)
    swappable = rows[..., 2:-1].sum(-1).mean(0)
    np.testing.assert_allclose(got["swappable_attention"].values[1], swappable, atol=1e-5)


@pytest.mark.parametrize("settings", [{"query": 1}, {"query": 7}, {"fixed_prefix": 5}])
def test_nothing_to_swap_is_an_error(settings):
    with pytest.raises(InputError, match="two slots"):
        Scores(**settings)(random_model(), Largest(), examples_of(random_tokens()))
