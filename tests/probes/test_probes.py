import jax
import jax.numpy as jnp
import numpy as np
import pytest
from my_lab import Largest
from scipy.special import log_softmax
from support import random_model, random_tokens

from jaxattn import ABSTAIN, Edit, Example, InputError, Labelled, Probe
from jaxattn.probes import Accuracy, Induction, Patterns, PreviousToken, WeightNorms


def values(probe, model, examples, task=Largest()):  # noqa: B008
    return {name: np.asarray(got.values) for name, got in probe(model, task, examples).items()}


def test_accuracy_counts_whole_answers_and_conflict_sets():
    class Sized(Largest):
        @property
        def strata(self):
            return {"size": [3, 5]}

    rng = np.random.default_rng(0)
    model = random_model()
    tokens = random_tokens(300)
    logits = np.asarray(model(tokens).logits[:, -2:])
    said = logits.argmax(-1)

    def often_as_said():
        return np.where(rng.random((300, 2)) < 0.6, said, rng.integers(0, 5, (300, 2)))

    answer = often_as_said()
    guess = often_as_said()
    guess[:40] = ABSTAIN
    mask = np.stack([rng.random(300) < 0.5, np.ones(300, bool)], 1)
    size = rng.choice([3, 5], 300)
    examples = Example(tokens, answer, mask, strata={"size": size}, heuristics={"guess": guess})
    got = values(Accuracy(), model, jax.tree.map(jnp.asarray, examples), Sized())

    def equal(a, b):
        return np.array([list(a[i][mask[i]]) == list(b[i][mask[i]]) for i in range(300)])

    right = equal(said, answer)
    shortcut_works = equal(guess, answer)
    conflict = ~shortcut_works & (np.arange(300) >= 40)
    losses = -np.take_along_axis(log_softmax(logits, -1), answer[..., None], -1)[..., 0]
    assert got["loss"] == pytest.approx(losses.mean(1, where=mask).mean(), rel=1e-5)
    assert got["accuracy"] == pytest.approx(right.mean())
    assert got["hard_accuracy"] == pytest.approx(right[~shortcut_works].mean())
    assert got["heuristic_agreement"] == pytest.approx([equal(said, guess)[conflict].mean()])
    assert got["accuracy_by_size"] == pytest.approx([right[size == n].mean() for n in (3, 5)])


def test_attention_probes_read_the_right_cells():
    model = random_model()
    tokens = jnp.array([[1, 2, 3, 1, 2, 1, 4]])
    examples = Example(tokens, tokens[:, -1:])
    pattern = values(Patterns(), model, examples)["pattern"][0]
    np.testing.assert_allclose(
        pattern[1], model(tokens).activations["layer_1.pattern"][0], atol=1e-6
    )
    previous = np.mean([pattern[..., i, i - 1] for i in range(1, 7)], axis=0)
    induction = (
        pattern[..., 3, 1] + pattern[..., 4, 2] + pattern[..., 5, 1] + pattern[..., 5, 4]
    ) / 3
    np.testing.assert_allclose(
        values(PreviousToken(), model, examples)["previous_token"], previous, atol=1e-6
    )
    np.testing.assert_allclose(
        values(Induction(), model, examples)["induction"], induction, atol=1e-6
    )


def test_the_baseline_of_attention_probes_is_what_a_head_without_queries_gets():
    model = random_model(windows=(None, 3))
    tokens = jnp.array([[1, 2, 3, 1, 2, 1, 4]])
    examples = Example(tokens, tokens[:, -1:])
    even = model.with_edits(Edit("layer_0.query", 0.0), Edit("layer_1.query", 0.0))
    for probe in (PreviousToken(), Induction()):
        expected = values(probe, even, examples)[probe.name][:, 0]
        found = values(probe, model, examples)[f"{probe.name}_uniform"]
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_weight_norms():
    model = random_model()
    tokens = random_tokens()
    got = WeightNorms()(model, Largest(), Example(tokens, tokens[:, -1:]))
    norms = dict(
        zip(dict(got["weight_norm"].axes)["parameter"], got["weight_norm"].values, strict=True)
    )
    assert norms["final_norm.scale"] == 4
    squares = sum(np.sum(leaf**2) for leaf in jax.tree.leaves(model.params))
    assert float(got["total_weight_norm"].values) == pytest.approx(float(squares) ** 0.5, rel=1e-5)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: {"x": jnp.zeros(3)}, "Name its axes"),
        (lambda: {"x": Labelled(jnp.zeros(3), ["a", "b"])}, "shape"),
        (lambda: {"x": Labelled(jnp.zeros(3), ["step"])}, "may not use the name 'step'"),
        (lambda: jnp.zeros(()), "must return a dict"),
    ],
)
def test_a_probe_that_breaks_the_contract_is_told_how(result, message):
    class Broken(Probe):
        def measure(self, model, task, examples):
            return result()

    with pytest.raises(InputError, match=message):
        Broken()(random_model(), Largest(), Example(random_tokens(), random_tokens()))
