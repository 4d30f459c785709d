"""Strategies against a plain count, and mixtures that were planted."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn.probes import Strategies
from jaxattn.tasks import Markov

TASK = Markov(length=40)
EXAMPLES = TASK.batch(jax.random.key(0), 64)


def counted(tokens):
    unigram = np.ones((len(tokens), 3))
    bigram = np.ones((len(tokens), 3))
    for query in range(len(tokens)):
        for at in range(query + 1):
            unigram[query, tokens[at]] += 1
            if at and tokens[at - 1] == tokens[query]:
                bigram[query, tokens[at]] += 1
    return [counts / counts.sum(axis=1, keepdims=True) for counts in (unigram, bigram)]


def test_the_default_strategies_are_counts_with_one_added():
    for example in (EXAMPLES[0], EXAMPLES[1]):
        strategies = TASK.strategies(example)
        assert list(strategies) == ["unigram", "bigram"]
        expected = counted(example.tokens.tolist())
        np.testing.assert_allclose(list(strategies.values()), expected, atol=1e-6)


def test_the_bigram_strategy_is_calibrated_on_the_chains():
    examples = TASK.batch(jax.random.key(1), 2048)
    assert np.array_equal(examples.answer[:, :-1], examples.tokens[:, 1:])
    said = np.asarray(jax.vmap(TASK.strategies)(examples)["bigram"][..., 0])
    happened = np.asarray(examples.answer == 0)
    for low in (0.1, 0.4, 0.7):
        within = (said >= low) & (said < low + 0.2)
        assert happened[within].mean() == pytest.approx(said[within].mean(), abs=0.02)


@pytest.mark.usefixtures("unchecked_types")
@pytest.mark.parametrize("weights", [(0.2, 0.5, 0.3), (0, 0, 1), (0.9, 0.1, 0), (0.05, 0.05, 0.9)])
def test_a_planted_mixture_is_recovered(weights):
    def model(batch, last):
        parts = np.array([counted(tokens) for tokens in batch.tokens.tolist()])
        mixture = weights[0] / 3 + weights[1] * parts[:, 0] + weights[2] * parts[:, 1]
        return SimpleNamespace(logits=jnp.log(mixture))

    results = Strategies().measure(model, TASK, EXAMPLES)
    np.testing.assert_allclose(results["strategy_weight"].values, weights, atol=0.02)
    assert results["strategy_residual"] < 1e-3


def test_strategies_that_are_no_probabilities_are_refused():
    class Counts(Markov):
        name = "counts"

        def strategies(self, example):
            return {"bigram": jnp.ones((self.length, self.states))}

    with pytest.raises(jaxattn.InputError, match="add up to 1"):
        jaxattn.tasks.check_task(Counts(length=5))
