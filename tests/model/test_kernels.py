"""The fast path against the plain formulas, and bfloat16."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import mostly_slow, random_model, random_tokens

from jaxattn import Edit, Example
from jaxattn.model.kernels import CpuKernels, Kernels, batch_last
from jaxattn.probes import Scores
from jaxattn.runtime.compiling import Compiled
from jaxattn.settings.tracing import with_numbers
from jaxattn.training.config import Config
from jaxattn.training.step.batches import training_batch

FAST = CpuKernels(own_gradients=True)
TOKENS = random_tokens(batch=16, length=5)


def as_trained(function, *arguments):
    """Under the compiler options of a small model."""
    compiled = Compiled(function, *arguments, effort="small")
    return compiled(jax.devices()[0], *arguments)


def assert_close(found, expected):
    for actual, desired in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(actual, desired, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("sizes", [(4, 2, 3, 5, 6, 7), (3, 3, 3, 3, 3, 3), (2, 1, 1, 4, 1, 2)])
def test_products_and_their_gradients_are_einsums(sizes):
    size = dict(zip("bhqkwo", sizes, strict=True))
    specs = ["bqhw,bkhw->bhqk", "bhqk,bkhw->bqhw", "bkw,wo->bko", "wkb,wo->bko"]
    specs += ["bkw,bkw->bk", "bkw,bk->bkw", "bkw,w->bkw", "bhqk,bkw->bqhw"]
    draw = np.random.default_rng(0).normal
    arrays = {
        spec: [
            draw(size=(2, *(size[axis] for axis in axes))).astype(np.float32)
            for axes in spec.replace("->", ",").split(",")
        ]
        for spec in specs
    }

    def fast(arrays):
        def with_gradients(spec, left, right, cotangent):
            einsum = partial(batch_last.einsum, spec, own_gradients=True)
            result, backward = jax.vjp(einsum, left, right)
            return result, *backward(cotangent)

        return {spec: with_gradients(spec, *arrays[spec]) for spec in specs}

    for spec, found in as_trained(jax.vmap(fast), arrays).items():
        left, right, cotangent = arrays[spec]
        left_axes, right_axes, result_axes = spec.replace("->", ",").split(",")
        expected = [  # The axis m is that of the vmap.
            np.einsum(f"m{left_axes},m{right_axes}->m{result_axes}", left, right),
            np.einsum(f"m{result_axes},m{right_axes}->m{left_axes}", cotangent, right),
            np.einsum(f"m{left_axes},m{result_axes}->m{right_axes}", left, cotangent),
        ]
        assert_close(found, expected)


@pytest.mark.parametrize(
    "settings",
    mostly_slow(
        [
            {},
            {"norm": "layer", "mlp_width": 24, "mlp_gate": True, "mlp_bias": True, "key_heads": 1},
            {"position": "rpe", "attend_to_self": False, "windows": (3, None), "convolution": 2},
            {"layers": 1, "norm": "none", "position": "rpe", "edits": ()},
            {"layers": 1, "norm": "none", "attention_bias": True, "key_heads": 1, "edits": ()},
            {"layers": 1, "norm": "none"},
        ],
        quick=(0, 5),
    ),
)
def test_a_model_gives_the_same_activations_and_gradients(settings):
    edits = settings.get("edits", [Edit("layer_0.value", 0.5, jnp.array([True, False])[:, None])])
    model = random_model(5, **{key: settings[key] for key in settings.keys() - {"edits"}})
    last = 1 if settings.get("layers") else 2  # One query of one layer has a further shortcut.

    def both_ways(params):
        def loss(params, kernels):
            output = replace(model, params=params, kernels=kernels)(TOKENS, edits=edits, last=last)
            return jnp.sin(output.logits).mean(), output

        gradient = jax.grad(loss, has_aux=True)
        return gradient(params, FAST), gradient(params, Kernels())

    assert FAST.for_pass(*TOKENS.shape).is_batch_last
    assert_close(*as_trained(both_ways, model.params))


@pytest.mark.parametrize(
    ("settings", "edits", "is_taken"),
    [
        ({}, [], True),
        ({}, [Edit("layer_0.pattern", 0.2)], True),
        ({}, [Edit("layer_0.value", 0.2)], False),
        ({"layers": 2}, [], False),
        ({"embedding_scale": 2}, [], False),
        ({"position": "ape"}, [], False),
    ],
)
def test_the_shortcut_by_token_is_taken_only_where_it_is_exact(settings, edits, is_taken):
    model = random_model(5, **{"layers": 1, "norm": "none"} | settings).with_edits(*edits)
    quick = replace(model, kernels=FAST)
    plain = replace(model, kernels=Kernels())
    assert ("scatter-add" in str(jax.make_jaxpr(lambda: quick(TOKENS, last=1))())) == is_taken
    assert_close(*jax.jit(lambda: (quick(TOKENS, last=1), plain(TOKENS, last=1)))())


def test_probes_get_the_same_scores_and_can_differentiate_forwards():
    model = random_model(5, layers=1)

    def both_ways(params):
        def scores(params, kernels):
            fast = replace(model, params=params, kernels=kernels)
            return Scores(temperature=0.1).of(fast, Example(TOKENS, TOKENS))["symbolic"].values

        fast = jax.jvp(partial(scores, kernels=CpuKernels()), (params,), (params,))
        plain = jax.jvp(partial(scores, kernels=Kernels()), (params,), (params,))
        return fast, plain

    assert_close(*as_trained(both_ways, model.params))


def test_bfloat16_rounds_the_operands_of_products_and_nothing_else():
    model = random_model(5, layers=1)
    rounded = replace(model, kernels=CpuKernels("bfloat16"))(TOKENS)
    assert {array.dtype for array in jax.tree.leaves(rounded)} == {np.dtype("float32")}
    assert 1e-4 < np.abs(rounded.logits - model(TOKENS).logits).max() < 0.1

    def short(array):
        return np.asarray(array.astype(jnp.bfloat16), float)

    seen = {site.removeprefix("layer_0."): array for site, array in rounded.activations.items()}
    queries = short(seen["rotated_query"])
    keys = short(seen["rotated_key"])
    assert_close(seen["logits"], np.einsum("bqhf,bkhf->bhqk", queries, keys) / 8**0.5)
    np.testing.assert_allclose(seen["pattern"].sum(axis=-1), 1, atol=1e-6)
    turned = model.architecture.position.rotate(seen["key"], jnp.arange(5), model.module.geometry)
    np.testing.assert_allclose(seen["rotated_key"], turned, atol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"norm": "none"}])
def test_a_traced_token_outside_the_vocabulary_gives_nan(settings):
    model = replace(random_model(5, layers=1, **settings), kernels=FAST)
    tokens = TOKENS.at[3, 1].set(11).at[5, 0].set(-1)
    logits = as_trained(lambda tokens: model(tokens, last=1).logits, tokens)
    assert np.flatnonzero(np.isnan(logits).any(axis=(1, 2))).tolist() == [3, 5]


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [[3, 3, 3], [3, 3, 4], [3, 5, 4, 3, 3], [3] * 5])
def test_members_share_a_batch_only_if_they_share_its_seed(seeds):
    config = Config(task={"name": "binding"}, train={"batch": 4}).filled()

    def tokens(seed):
        member = with_numbers(config, config.numbers() | {"data_seed": seed})
        return training_batch(member, 7).tokens

    found = jax.jit(jax.vmap(tokens))(jnp.array(seeds))
    each = [jax.jit(tokens)(seed) for seed in seeds]
    np.testing.assert_array_equal(found, each)
    assert np.array_equal(found[0], found[2]) == (seeds[0] == seeds[2])
