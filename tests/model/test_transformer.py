from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax
from support import random_model, random_tokens

from jaxattn import Edit, InputError


def plain_forward(settings, params, tokens):
    """One sequence in NumPy, a head at a time, with no position encoding."""

    def norm(x, weights):
        if settings.norm == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + settings.norm_epsilon)
        return x * weights["scale"] + weights.get("bias", 0)

    def linear(x, weights):
        return x @ weights["kernel"] + weights.get("bias", 0)

    x = params["tokens"]["embedding"][tokens]
    key_heads = settings.key_heads or settings.heads
    for index in range(settings.layers):
        layer = params[f"layer_{index}"]
        normed = norm(x, layer["attention_norm"])
        attention = layer["attention"]
        queries = np.split(linear(normed, attention["query"]), settings.heads, axis=1)
        keys = np.split(linear(normed, attention["key"]), key_heads, axis=1)
        values = np.split(linear(normed, attention["value"]), key_heads, axis=1)
        heads = []
        for head, q in enumerate(queries):
            shared = head * key_heads // settings.heads
            logits = q @ keys[shared].T / np.sqrt(q.shape[1])
            pattern = softmax(np.where(np.tri(len(x)), logits, -np.inf), axis=1)
            heads.append(pattern @ values[shared])
        x = x + linear(np.hstack(heads), attention["output"])
        if settings.mlp_width:
            read = normed if settings.block == "parallel" else norm(x, layer["mlp_norm"])
            x = x + linear(np.maximum(linear(read, layer["mlp_in"]), 0), layer["mlp_out"])
    return linear(norm(x, params["final_norm"]), params["readout"])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mlp_width": 24, "heads": 4, "key_heads": 2, "query_key_width": 2, "value_width": 6},
        {"mlp_width": 24, "block": "parallel", "norm": "layer", "mlp_bias": True},
        {"attention_bias": True},
    ],
    ids=str,
)
def test_agrees_with_a_plain_implementation(settings):
    model = random_model(position="none", activation="relu", **settings)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: np.float32(x + 0.1 * rng.normal(size=x.shape)), model.params)
    tokens = random_tokens()[0]
    expected = plain_forward(model.architecture, params, np.asarray(tokens))
    np.testing.assert_allclose(model.with_params(params)(tokens).logits, expected, atol=1e-4)


def test_without_itself_or_a_residual_a_query_reads_only_earlier_tokens():
    model = random_model(layers=1, attend_to_self=False, residual=False)
    logits, activations = model(random_tokens())
    assert not np.triu(activations["layer_0.pattern"]).any()
    assert not logits[:, 0].any()


def test_dropout_acts_only_with_a_key():
    model = random_model(dropout=0.5)
    tokens = random_tokens()
    np.testing.assert_array_equal(model(tokens).logits, random_model()(tokens).logits)
    training = replace(model, dropout_key=jax.random.key(0))(tokens).activations
    ratio = np.asarray(training["layer_0.input"] / training["embedding"])
    assert set(ratio.ravel().round(5)) == {0, 2}
    assert ratio.mean() == pytest.approx(1, abs=0.15)


def test_every_site_can_be_edited_and_reaches_the_logits():
    model = random_model(layers=1, mlp_width=8)
    tokens = random_tokens()
    clean = model(tokens)
    other = model(random_tokens(seed=2))
    for site, value in other.activations.items():
        edited = model(tokens, edits=[Edit(site, value)])
        np.testing.assert_array_equal(edited.activations[site], value)
        assert np.abs(edited.logits - clean.logits).max() > 1e-3, site


def test_zeroing_a_head_equals_zeroing_its_output_weights():
    model = random_model()
    tokens = random_tokens()
    edit = Edit("layer_0.head_output", 0.0, mask=jnp.array([False, True])[:, None])
    params = jax.tree.map(np.array, model.params)
    params["layer_0"]["attention"]["output"]["kernel"][8:] = 0
    expected = model.with_params(params)(tokens).logits
    np.testing.assert_allclose(model(tokens, edits=[edit]).logits, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda m: m([1, 2], edits=[Edit("layer_0.patern", 0.0)]),
            "Did you mean 'layer_0.pattern'",
        ),
        (lambda m: m([1, 2], edits=[Edit("layer_0.input", np.zeros((3, 16)))]), r"\(1, 2, 16\)"),
        (lambda m: m([1, 11]), "Token 11 is outside"),
        (lambda m: m([1, -1]), "Token -1 is outside"),
        (lambda m: m([1.5, 2]), "must be integers"),
        (lambda m: m("a=3"), "must be integers"),
        (lambda m: m([1, 2], last=3), "last must be"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(random_model())


def test_the_convolution_adds_weighted_earlier_embeddings():
    model = random_model(convolution=2)
    activations = model(random_tokens()[0]).activations
    weights = np.asarray(model.params["convolution"])
    expected = embedded = np.asarray(activations["embedding"])
    for back, row in enumerate(weights, 1):
        expected = expected + row * (np.eye(7, k=-back) @ embedded)
    np.testing.assert_allclose(activations["layer_0.input"], expected, atol=1e-5)


def test_length_scaling_follows_the_training_length_on_longer_inputs():
    tokens = random_tokens(length=12)[0]
    plain = random_model(length_scaling=False)(tokens).activations
    scaled = random_model(length_scaling=True)(tokens).activations
    factors = np.log(np.arange(1, 13))[:, None] / np.log(7)
    expected = np.asarray(plain["layer_0.logits"]) * factors
    np.testing.assert_allclose(scaled["layer_0.logits"], expected, atol=1e-5)
