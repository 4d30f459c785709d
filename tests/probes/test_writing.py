"""Greedy decoding, against a plain loop that calls the model once for each token."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
from support import mostly_slow

import jaxattn
from jaxattn import probes, tasks
from jaxattn.probes.writing import as_text
from jaxattn.training.step.batches import signature_of

WORDS = ["".join(letters) for n in (1, 2, 3) for letters in itertools.product("abc", repeat=n)]


def untrained(task, seed=0, **settings):
    architecture = jaxattn.Transformer(layers=1, width=16, **settings)
    initialise = partial(jaxattn.Model.init, architecture, signature_of(task))
    return jax.jit(initialise)(jax.random.key(seed))


@jax.jit
def next_shares(model, tokens, scale):
    return jax.nn.softmax(model(tokens, scale=scale).logits[-1])


def generated(model, task, examples, text=None):
    return jax.jit(lambda model: probes.Generate(text=text)(model, task, examples))(model)


def greedy(model, task, typed, most):
    tokens = typed.tokens.tolist()
    words = []
    probability = 1.0
    while len(words) < most and "⟨end⟩" not in words:
        shares = np.asarray(next_shares(model, np.array(tokens), typed.scale))
        words.append(task.outputs[int(shares.argmax())])
        probability *= float(shares.max())
        if words[-1] in task.vocabulary:
            tokens.append(task.vocabulary.index(words[-1]))
    return words, probability


@pytest.fixture
def doubling(tmp_path):
    (tmp_path / "a.csv").write_text("input,answer\n" + "".join(f"{w},{w}{w}\n" for w in WORDS))
    return tasks.Dataset(path=tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("task", "text", "count"),
    mostly_slow(
        [
            (tasks.WindowSum(length=4), "1 2 3 4 =", 4),
            (tasks.WindowSum(length=4), "1 2 3 4 = 1", 3),
            (tasks.Addition(scale=2, test_scales=(2,)), "^123+456=", 4),
            (tasks.Markov(length=6), "0 1 2", 4),
            (tasks.Modular(modulus=5), "1 2 =", 1),
        ]
    ),
)
def test_a_typed_input_gets_its_whole_answer(task, text, count):
    model = untrained(task)
    found = generated(model, task, task.batch(jax.random.key(0), 2), text)
    words, probability = greedy(model, task, task.parse(text), count)
    assert [task.outputs[output] for output in found["written"].values] == words
    assert found["written_probability"].values == pytest.approx(probability, rel=1e-4)


@pytest.mark.slow
def test_an_answer_runs_to_its_end_marker_whatever_the_right_one_is(doubling):
    examples = doubling.subset(8, held_out=False)
    texts = set()
    for seed in (0, 1, 2):
        model = untrained(doubling, seed)
        written = generated(model, doubling, examples)["written"].values
        for row in range(8):
            words, _ = greedy(model, doubling, doubling.parse(doubling.describe(examples[row])), 7)
            expected = "".join(words[:-1]) if "⟨end⟩" in words else "".join(words) + " …"
            assert as_text(doubling, np.asarray(written[row])) == expected
            texts.add(expected)
    assert {"…" in text for text in texts} == {True, False}


def test_an_answer_stops_where_a_table_of_positions_does(doubling):
    model = untrained(doubling, position="ape")
    found = generated(model, doubling, doubling.subset(2, held_out=True), "abcabcab")
    assert len(found["written"].values) == 2  # Of ten positions, the input takes nine.
