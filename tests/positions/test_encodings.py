"""One conformance suite over every encoding, then each against its literal formula."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ENCODINGS, random_model, random_tokens

import jaxattn
from jaxattn.model import Signature, Transformer
from jaxattn.positions import (
    APE,
    IPE,
    LBPE,
    RPE,
    Geometry,
    NoEncoding,
    Pairs,
    Relation,
    RoPE,
    Sinusoidal,
)
from jaxattn.settings.tracing import traced_numbers, with_numbers


@pytest.fixture(params=ENCODINGS, ids=repr, scope="module")
def model(request):
    return random_model(position=request.param)


def test_shapes(model):
    logits, activations = model(random_tokens())
    assert logits.shape == (3, 7, 5)
    assert activations["layer_1.pattern"].shape == (3, 2, 7, 7)
    np.testing.assert_allclose(activations["layer_1.pattern"].sum(-1), 1, atol=1e-5)


def test_a_token_changes_nothing_before_it(model):
    tokens = random_tokens()
    before = model(tokens).logits
    after = model(tokens.at[:, 4].set((tokens[:, 4] + 1) % 11)).logits
    np.testing.assert_array_equal(before[:, :4], after[:, :4])
    assert np.abs(before - after)[:, 4:].max(axis=-1).min() > 0


def test_the_last_positions_alone_give_the_same_logits(model):
    tokens = random_tokens()
    np.testing.assert_allclose(
        model(tokens, last=2).logits, model(tokens).logits[:, -2:], atol=1e-5
    )


def test_order_matters_to_one_layer_unless_there_is_no_encoding(model):
    encoding = model.architecture.position
    tokens = jnp.arange(7)
    one_layer = random_model(layers=1, position=encoding)
    shuffled = tokens[jnp.array([5, 3, 4, 0, 2, 1, 6])]
    change = np.abs(one_layer(tokens).logits[-1] - one_layer(shuffled).logits[-1]).max()
    assert (change < 1e-5) == isinstance(encoding, NoEncoding)


def test_vmapped_equals_solo(model):
    def logits(numbers, params):
        member = with_numbers(model.architecture, numbers)
        return jaxattn.Model(member, model.signature, params)(random_tokens()).logits

    first = traced_numbers(model.architecture), model.params
    second = jax.tree.map(lambda array: 1.5 * array, first)
    together = jax.jit(jax.vmap(logits))(*jax.tree.map(lambda *x: jnp.stack(x), first, second))
    np.testing.assert_allclose(together, [logits(*first), logits(*second)], atol=2e-5)


def test_two_bases_differ_in_one_process():
    slow = random_model(position=RoPE(base=1e4))(random_tokens()).logits
    fast = random_model(position=RoPE(base=2))(random_tokens()).logits
    assert np.abs(slow - fast).max() > 0.01


@pytest.mark.parametrize(
    ("pairing", "real", "imaginary"),
    [("half", [0, 1, 2], [3, 4, 5]), ("interleaved", [0, 2, 4], [1, 3, 5])],
)
def test_rope_is_complex_multiplication(pairing, real, imaginary):
    vectors = np.random.default_rng(0).normal(size=(1, 5, 1, 8)).astype(np.float32)
    encoding = RoPE(base=30, planes=3, pairing=pairing)
    got = np.asarray(encoding.rotate(jnp.asarray(vectors), jnp.arange(5), Geometry(8, 1, 8, 5)))
    angles = np.arange(5)[:, None, None] * 30 ** (-2 * np.arange(3) / 6)
    expected = (vectors[..., real] + 1j * vectors[..., imaginary]) * np.exp(1j * angles)
    np.testing.assert_allclose(got[..., real] + 1j * got[..., imaginary], expected, atol=1e-5)
    np.testing.assert_array_equal(got[..., 6:], vectors[..., 6:])


def test_the_base_angle_keeps_the_training_length():
    by_base_angle = RoPE(base_angle=1.5, planes=1)
    by_angle = RoPE(angles=(1.5 * np.pi / 6,))
    tokens = random_tokens(length=9)
    logits = [
        random_model(position=encoding)(tokens).logits for encoding in (by_base_angle, by_angle)
    ]
    np.testing.assert_allclose(*logits, atol=1e-5)


@pytest.mark.parametrize(
    ("encoding", "label"), [(RPE(), lambda i, j: i - j), (IPE(), lambda i, j: (i + 2 * j) % 3)]
)
def test_labelled_encodings_add_a_row_to_the_key(encoding, label):
    model = random_model(layers=1, position=encoding)
    seen = jax.device_get(model(random_tokens()[0]).activations)
    table = np.asarray(model.params["layer_0"]["attention"]["position"]["table"])
    for i, j in zip(*np.tril_indices(7), strict=True):
        products = seen["layer_0.query"][i] * (seen["layer_0.key"][j] + table[label(i, j)])
        np.testing.assert_allclose(
            seen["layer_0.logits"][:, i, j], products.sum(-1) / 8**0.5, atol=1e-5
        )


def test_the_scale_hint_counts_distances_in_scales():
    at = jnp.arange(9)
    pairs = Pairs(at[None, -1:, None], at[None, None, ::-1], jnp.array([4, 1])[:, None, None])
    labels = RPE(scale_hint=3).relation(Geometry(8, 1, 8, 9))(pairs)[:, 0]
    assert labels.tolist() == [[0, 1, 2, 2, 3, 4, 5, 5, 6], list(range(0, 27, 3))]
    with pytest.raises(jaxattn.InputError, match="needs a scale hint"):
        random_model(position=RPE(scale_hint=3))(random_tokens())


@pytest.mark.parametrize(
    ("plain", "on_arrays"),
    [
        (lambda i, j: 2 if j == 0 else min(i - j, 1), lambda i, j: jnp.where(j == 0, 2, i > j)),
        (lambda i, j, n: {0: 1, n: 2}.get(i - j, 0), lambda i, j, n: (i == j) + 2 * (i - j == n)),
    ],
)
def test_a_relation_may_be_plain_python(plain, on_arrays):
    at = jnp.arange(6)
    pairs = Pairs(at[None, :, None], at[None, None], jnp.array([2, 5])[:, None, None])
    for label in (Relation(plain, 3), jax.jit(Relation(plain, 3).__call__)):
        np.testing.assert_array_equal(label(pairs), Relation(on_arrays, 3)(pairs))


def test_sinusoids_are_the_literal_formula():
    got = Sinusoidal().embed({}, jnp.arange(9), Geometry(6, 1, 6, 4))
    turns = np.arange(9)[:, None] / 10_000 ** (np.array([0, 2, 4]) / 6)
    np.testing.assert_allclose(got[:, 0::2], np.sin(turns), atol=1e-6)
    np.testing.assert_allclose(got[:, 1::2], np.cos(turns), atol=1e-6)


def test_lbpe_mixes_rows_by_a_network_that_never_sees_the_length():
    model = random_model(layers=1, position=LBPE())
    seen = jax.device_get(model(random_tokens(length=12)[0]).activations)
    params = jax.device_get(model.params["layer_0"]["attention"]["position"])
    for i, j in [(0, 0), (5, 2), (11, 11), (11, 0)]:
        hidden = np.maximum(
            np.array([1 / (1 + i), 1 / (1 + j), 1 / (1 + i - j), 1]) @ params["hidden"], 0
        )
        shares = np.exp(hidden @ params["output"])
        row = np.tensordot(shares / shares.sum(), params["table"], 1)
        products = seen["layer_0.query"][i] * (seen["layer_0.key"][j] + row)
        np.testing.assert_allclose(
            seen["layer_0.logits"][:, i, j], products.sum(-1) / 8**0.5, atol=1e-5
        )


def test_a_relation_may_differ_by_example():
    relation = Relation(lambda query, key, scale: query - key == scale, count=2)
    architecture = Transformer(layers=1, position=IPE())
    model = jaxattn.Model.init(architecture, Signature(11, 5, (7,), relation), jax.random.key(0))
    tokens = random_tokens(1).repeat(2, axis=0)
    both = model(tokens, scale=jnp.array([1, 3])).logits
    np.testing.assert_allclose(both[1], model(tokens[0], scale=3).logits, atol=1e-5)
    assert np.abs(both[0] - both[1]).max() > 1e-3


@pytest.mark.parametrize("kind", [APE, RPE])
def test_a_length_past_the_table_is_refused(kind):
    with pytest.raises(jaxattn.InputError, match="max_length=9"):
        random_model(position=kind())(random_tokens(length=9))
    assert np.isfinite(random_model(position=kind(max_length=9))(random_tokens(length=9))[0]).all()


def test_ipe_needs_a_relation():
    with pytest.raises(jaxattn.InputError, match="this task has none"):
        jaxattn.Model.init(Transformer(position=IPE()), Signature(3, 3, (4,)), jax.random.key(0))


def test_attention_agrees_with_jax_inside_another_model():
    class Mine(nn.Module):
        @nn.compact
        def __call__(self, hidden):
            geometry = Geometry(width=16, heads=4, query_key_width=4, length=6)
            return jaxattn.Attention(NoEncoding(), geometry, key_heads=2, name="mixer")(hidden)

    hidden = jax.random.normal(jax.random.key(0), (2, 6, 16))
    got, variables = Mine().init_with_output(jax.random.key(1), hidden)
    weights = {name: dense["kernel"] for name, dense in variables["params"]["mixer"].items()}
    queries = (hidden @ weights["query"]).reshape(2, 6, -1, 4)
    keys = (hidden @ weights["key"]).reshape(2, 6, -1, 4)
    values = (hidden @ weights["value"]).reshape(2, 6, -1, 4)
    with jax.numpy_rank_promotion("allow"):
        mixed = jax.nn.dot_product_attention(queries, keys, values, is_causal=True)
    np.testing.assert_allclose(got, mixed.reshape(2, 6, 16) @ weights["output"], atol=1e-5)


def test_a_default_cannot_hide_a_relations_scale():
    pairs = Pairs.of(jnp.arange(3), jnp.arange(3), [2])
    with pytest.raises(jaxattn.InputError, match="third parameter, n, has a default"):
        Relation(lambda i, j, n=1: i - j == n, count=2)(pairs)
    assert Relation(lambda i, j, *, n=1: i - j == n, count=2)(pairs)[0, 2].tolist() == [0, 1, 0]
    assert Relation(lambda i, j, n: i - j == n, count=2)(pairs)[0, 2].tolist() == [1, 0, 0]


def test_lbpe_can_read_positions_in_units_of_each_examples_scale():
    encoding = LBPE(reads_scale=True)
    geometry = Geometry(width=4, heads=1, query_key_width=4, length=5)
    params = jax.jit(lambda key: encoding.init_bias(key, geometry))(jax.random.key(0))
    pairs = Pairs.of(jnp.arange(5), jnp.arange(5), jnp.array([2, 4]))
    weights = jax.jit(lambda: encoding.label_weights(params, pairs, geometry))()
    for example, scale in enumerate([2, 4]):
        inputs = np.array([1 / 5, 1 / 2, 1 / 4, 1, 4 / scale, 1 / scale, 3 / scale])
        scores = np.exp(np.maximum(inputs @ np.array(params["hidden"]), 0) @ params["output"])
        np.testing.assert_allclose(weights[example, 4, 1], scores / scores.sum(), rtol=1e-4)
