"""A user's own Linen module, through training, replay, forks and the report."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from my_recipe import PostNorm
from support import assert_same_bits, random_tokens

import jaxattn
from jaxattn import Edit, Example, InputError, Model, Signature
from jaxattn.positions import APE, RoPE
from jaxattn.probes import Scores

SIGNATURE = Signature(11, 5, (7,))


def model_of(call, signature=SIGNATURE):
    class Module(nn.Module):
        __call__ = nn.compact(call)

    class Own(jaxattn.Architecture):
        def module(self, signature):
            return Module()

    return Model.init(Own(), signature, jax.random.key(0))


def attention(heads=2):
    return jaxattn.Attention(RoPE(), SIGNATURE.geometry(8, heads))


@pytest.mark.slow
@pytest.mark.parametrize("position", [RoPE(base=20), APE()], ids=lambda encoding: encoding.name)
def test_scores_are_those_of_swapping_by_hand(position):
    model = Model.init(PostNorm(position=position), SIGNATURE, jax.random.key(0))
    tokens = random_tokens(batch=1, length=7)
    probe = Scores(query=2)  # One pair of slots, so no weighting.
    found = jax.jit(lambda model: probe.of(model, Example(tokens, tokens[:, -1:])))(model)

    @jax.jit
    def swapped_rows(model):
        seen = model(tokens[0]).activations
        fixed = seen.get("position_embedding", 0)
        order = np.array([1, 0, 2, 3, 4, 5, 6])
        edit = Edit("layer_1.input", (seen["layer_1.input"] - fixed)[order] + fixed)
        again = model(tokens[0], edits=[edit]).activations
        return seen["layer_1.pattern"][:, 2, :2], again["layer_1.pattern"][:, 2, :2]

    rows = np.array(swapped_rows(model))
    before, after = rows / np.linalg.norm(rows, axis=-1, keepdims=True)
    np.testing.assert_allclose(found["positional"].values[1], (before * after).sum(1), atol=1e-5)
    np.testing.assert_allclose(
        found["symbolic"].values[1], (before[:, ::-1] * after).sum(1), atol=1e-5
    )


def test_a_module_is_told_when_it_trains_and_may_give_the_last_logits_alone():
    def call(self, tokens, train):
        hidden = nn.Dropout(0.5, deterministic=not train)(nn.Embed(11, 5)(tokens))
        return hidden.mean(axis=1)

    model = model_of(call)
    tokens = random_tokens()
    expected = model.params["Embed_0"]["embedding"][tokens].mean(axis=1)[:, None]
    np.testing.assert_allclose(model(tokens).logits, expected, atol=1e-6)
    training = Model(model.architecture, SIGNATURE, model.params, dropout_key=jax.random.key(0))
    assert not np.allclose(training(tokens).logits, expected)
    with pytest.raises(InputError, match=r"must give logits of shape"):
        model(tokens, last=2)


def test_sites_inside_a_transformation_are_hidden_and_leak_nothing():
    def call(self, tokens):
        hidden = jaxattn.site("outer", nn.Embed(11, 8)(tokens))
        hidden = nn.remat(jaxattn.Attention)(RoPE(), SIGNATURE.geometry(8, 2))(hidden)
        return nn.Dense(5)(hidden)

    model = model_of(call)
    tokens = random_tokens()
    assert set(jax.jit(lambda: model(tokens).activations)()) == {"outer"}
    with pytest.raises(InputError, match=r"outside nn\.scan and nn\.remat"):
        Scores().of(model, Example(tokens, tokens))


def uneven(self, tokens):
    return nn.Dense(5)(attention(1)(attention(2)(nn.Embed(11, 8)(tokens))))


def no_input_site(self, tokens):
    hidden = jaxattn.add_positions(self, nn.Embed(11, 8)(tokens), APE(), SIGNATURE.geometry(8, 2))
    return nn.Dense(5)(attention()(hidden))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (uneven, "equally many heads"),
        (no_input_site, r"need the site layer_0\.input"),
        (lambda self, x: nn.BatchNorm(False)(nn.Embed(11, 5)(x)), "running statistics"),
        (lambda self, x: jaxattn.site("a", jaxattn.site("a", nn.Embed(11, 5)(x))), "'a' twice"),
    ],
)
def test_what_cannot_be_scored_says_why(call, message):
    tokens = random_tokens()
    with pytest.raises(InputError, match=message):
        jax.eval_shape(lambda: Scores().of(model_of(call), Example(tokens, tokens)))


@pytest.mark.slow
def test_it_is_swept_replayed_patched_forked_and_reported(tmp_path):
    settings = {"task": {"name": "index", "length": 3, "symbols": 3}, "model": PostNorm(layers=1)}
    changes = {"train.steps": 12, "train.warmup_steps": 2, "train.optimizer": "muon"}
    changes |= {"evaluate.examples": 32, "checkpoint.every": 4, "train.group_size": 2}
    changes |= {"sweep.model.position.base": [2, 1000]}
    run = jaxattn.train(settings, changes, tmp_path / "run", progress=False)
    assert run.metrics.positional.sizes == {"member": 2, "step": 3, "layer": 1, "head": 2}
    assert (run.metrics.positional[0] != run.metrics.positional[1]).all()

    found = run.replay(["patch", "discrepancy", "queries_and_keys"], [5], [0])
    assert np.abs(found.patch_effect).min() > 0 and found.discrepancy.min() > 0
    fork = run.fork(5, out=tmp_path / "fork", progress=False)
    assert_same_bits(fork.params(12, 1), run.params(12, 1))

    page = jaxattn.report.write_report(run, tmp_path / "report.html").read_text()
    assert "Attention is missing" not in page and '"planes":null' not in page.replace(" ", "")


@pytest.mark.slow
def test_a_module_without_attention_trains_and_is_reported(tmp_path):
    class Flat(nn.Module):
        signature: Signature

        @nn.compact
        def __call__(self, tokens):
            inputs = jax.nn.one_hot(tokens, self.signature.vocabulary_size).reshape(len(tokens), -1)
            return nn.Dense(self.signature.output_size)(nn.relu(nn.Dense(32)(inputs)))

    class Perceptron(jaxattn.Architecture):
        def module(self, signature):
            return Flat(signature)

    settings = {"task": {"name": "index", "length": 3, "symbols": 3}, "model": Perceptron()}
    changes = {"train.steps": 150, "train.learning_rate": 3e-2, "evaluate.examples": 32}
    with pytest.raises(InputError, match=r"evaluate\.probes=\[\]"):
        jaxattn.train(settings, changes, tmp_path / "run", progress=False)
    run = jaxattn.train(
        settings, changes | {"evaluate.probes": []}, tmp_path / "run", progress=False
    )
    assert run.metrics.accuracy[0, -1] == 1
    assert "systematic" in jaxattn.report.write_report(run, tmp_path / "report.html").read_text()
