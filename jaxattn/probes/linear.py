"""What can be read linearly from an activation, and the subspace that holds it.

Both probes fit on the even-numbered examples and test on the odd ones, afresh for each model.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int
from pydantic import NonNegativeFloat, PositiveInt

from jaxattn.errors import InputError, suggest
from jaxattn.examples import ABSTAIN, Example
from jaxattn.model import Edit, Model
from jaxattn.probes.behaviour import gives_answer
from jaxattn.probes.contract import Labelled, Measurements
from jaxattn.probes.counterfactuals import (
    SelectiveProbe,
    counterfactuals_of,
    has_answer,
    map_over_examples,
)
from jaxattn.probes.sites import role_positions, sites_named
from jaxattn.randomness import seeded_key
from jaxattn.tasks import Task

_FIT_STEPS = 300
# On a CPU, JAX 0.10 can deadlock in a batched decomposition, which waits on its own thread pool.
_eigh = sequential_vmap(lambda matrix: jnp.linalg.eigh(matrix))
_svd = sequential_vmap(lambda matrix: jnp.linalg.svd(matrix, full_matrices=False))


class Classifier(NamedTuple):
    """A linear classifier for each slot of a concept, on vectors from which `mean` is taken."""

    mean: Float[Array, " feature"]
    weights: Float[Array, "feature slot label"]
    bias: Float[Array, "slot label"]

    def accuracy(
        self, vectors: Float[Array, "batch feature"], labels: Int[Array, "batch slot"]
    ) -> Float[Array, ""]:
        logits = jnp.tensordot(vectors - self.mean[None], self.weights, 1) + self.bias[None]
        return (logits.argmax(axis=-1) == labels).mean(where=labels != ABSTAIN)


def fit(
    vectors: Float[Array, "batch feature"],
    labels: Int[Array, "batch slot"],
    classes: int,
    components: int | None,
    penalty: float,
) -> Classifier:
    """Fit softmax regression on the leading principal components, with an L1 penalty, by FISTA."""
    targets = jax.nn.one_hot(labels, classes)  # All zero where the label abstains.
    has_label = targets.sum(axis=-1, keepdims=True)
    mean = vectors.mean(axis=0)
    variances, axes = _eigh(jnp.cov(vectors.T).reshape(len(mean), -1))
    # Loud components are scaled down to the median one, or they would drown the rest. No variance
    # is then above 1, so a step of 1 is stable.
    floor = jnp.maximum(jnp.median(variances), 1e-6 * variances[-1] + 1e-12)
    basis = (axes * jax.lax.rsqrt(jnp.maximum(variances, floor))[None])[:, -(components or 0) :]
    inputs = (vectors - mean[None]) @ basis
    initial_bias = jnp.where(targets.any(axis=0), 0, -1e9)

    def step(index: Array, state: tuple) -> tuple:
        lookahead = jax.tree.map(lambda now, then: now + index / (index + 3) * (now - then), *state)
        shares = jax.nn.softmax(jnp.tensordot(inputs, lookahead[0], 1) + lookahead[1][None])
        errors = shares * has_label - targets
        errors /= jnp.maximum(has_label.sum(axis=0, keepdims=True), 1)
        weights = lookahead[0] - jnp.tensordot(inputs.T, errors, 1)
        sparse = jnp.sign(weights) * jnp.maximum(jnp.abs(weights) - penalty, 0)
        return (sparse, lookahead[1] - errors.sum(axis=0)), state[0]

    start = jnp.zeros((basis.shape[1], *initial_bias.shape)), initial_bias
    (weights, bias), _ = jax.lax.fori_loop(0, _FIT_STEPS, step, (start, start))
    return Classifier(mean, jnp.tensordot(basis, weights, 1), bias)


class _ConceptProbe(SelectiveProbe):
    """A probe that fits a linear classifier of a concept to one position of an activation.

    Attributes:
        concept: The name of the label to classify, which is one of the task's `concepts`.
        site: The activation to read, which must have no head axis. A name such as `output` is read
            in each layer in turn, and one such as `layer_1.output` in a single layer.
        at: The name of one of the task's roles, whose last position is read. If it is not set, each
            example is read at its query.
        components: How many of the activation's leading principal components the classifier may
            use. If it is not set, it may use all.
        penalty: The strength of the L1 penalty on the classifier's weights.
    """

    examples: PositiveInt | None = 2048
    concept: str = "answer"
    site: str = "output"
    at: str | None = None
    components: PositiveInt | None = None
    penalty: NonNegativeFloat = 1e-4

    def _positions(self, task: Task, examples: Example) -> Int[Array, " batch"]:
        """Return the position to read in each example, or -1 where an example lacks the role."""
        length = examples.tokens.shape[1]
        if self.at is None:
            return examples.query_positions()
        in_role = role_positions(map_over_examples(task.roles, examples), self.at)
        return jnp.max(jnp.where(in_role, jnp.arange(length)[None], -1), axis=1)

    def _labels(self, task: Task, examples: Example) -> Int[Array, "batch slot"]:
        concepts = map_over_examples(task.concepts, examples)
        if self.concept not in concepts:
            raise InputError(
                f"The task has no concept '{self.concept}'. {suggest(self.concept, concepts)}"
            )
        labels = concepts[self.concept].reshape(len(examples), -1)
        if labels.dtype.kind not in "iu" or len(examples) < 4:
            raise InputError(f"Probe {self.name} needs integer labels, and 4 examples or more.")
        is_usable = has_answer(examples) & (self._positions(task, examples) >= 0)
        return jnp.where(is_usable[:, None], labels, ABSTAIN)

    def _vectors(
        self, model: Model, examples: Example, positions: Int[Array, " batch"]
    ) -> Iterator[tuple[int, str, Float[Array, "batch feature"]]]:
        activations = model(examples).activations
        for layer, site in sites_named(self.site, activations).items():
            if activations[site].ndim != 3:
                raise InputError(f"Probe {self.name} needs a site without heads, such as output.")
            yield layer, site, activations[site][jnp.arange(len(examples)), positions]

    def _fit_and_test(
        self, task: Task, vectors: Float[Array, "batch feature"], labels: Int[Array, "batch slot"]
    ) -> tuple[Classifier, Float[Array, ""]]:
        """Fit a classifier on the even-numbered examples, and find its accuracy on the odd ones."""
        classes = max(len(task.vocabulary), len(task.outputs))
        classifier = fit(vectors[::2], labels[::2], classes, self.components, self.penalty)
        accuracy = classifier.accuracy(vectors[1::2], labels[1::2])
        return classifier, jnp.where(labels.max() < classes, accuracy, jnp.nan)


class LinearProbe(_ConceptProbe):
    """Measure how well a concept can be read linearly from each layer's activation.

    A classifier is fitted on the even-numbered examples and tested on the odd ones, afresh for each
    model and layer. It is softmax regression with an L1 penalty, fitted by 300 steps of FISTA.
    Principal components above the median variance are first scaled down to it.

    The result is `probe_accuracy`, by layer. For a concept that is a vector of labels, it is the
    mean over all of them. Compare it with step 0, since an untrained model can carry a concept too.
    """

    name = "linear_probe"

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        labels, positions = self._labels(task, examples), self._positions(task, examples)
        layers, _, vectors = zip(*self._vectors(model, examples, positions), strict=True)
        accuracy = jax.lax.map(
            lambda one: self._fit_and_test(task, one, labels)[1], jnp.stack(vectors)
        )
        return {"probe_accuracy": Labelled(accuracy, ["layer"], {"layer": layers})}


class Subspace(_ConceptProbe):
    """Find the subspace that holds a concept, and test whether the model's answer depends on it.

    A classifier is fitted in each layer as for `LinearProbe`, and its leading directions make an
    orthonormal basis U. On the tested examples, the activation h is then replaced by
    `h + U U^T (h' - h)`, where h' comes from a counterfactual. The results, by layer, are:

    - `subspace_accuracy`: the accuracy of the classifier.
    - `subspace_basis`: the directions of U.
    - `subspace_rank`: how many were found. If that is below `rank`, the others are zero.
    - `subspace_moved`: the share of answers that are the counterfactual's after the swap.
    - `random_moved` and `whole_moved`: the same share after a swap within one random subspace of
      equal rank, and after a swap of the whole vector.
    - `subspace_point`: each tested example's coordinates along the basis. With each one's
      `subspace_label`, this is what `jaxattn.report.plot_subspace` draws.

    Attributes:
        rank: The number of the classifier's leading directions that span the subspace.
        counterfactual: The name of the task's counterfactual from which the swapped values come, or
            `other_example`, which every task has. If it is not set, it is the task's first.
    """

    name = "subspace"
    rank: PositiveInt = 9
    counterfactual: str | None = None

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        labels, positions = self._labels(task, examples), self._positions(task, examples)
        test_examples, test_positions = examples[1::2], positions[1::2]
        counterfactuals = counterfactuals_of(task, examples, self.counterfactual)[1::2]
        mask = jax.nn.one_hot(test_positions, test_examples.tokens.shape[1], dtype=bool)[..., None]

        def moved_share(site: str, new: Array, basis: Array | None) -> Float[Array, ""]:
            edit = Edit(site, new[:, None], mask, basis)
            logits = model(test_examples, edits=[edit]).logits[:, -test_examples.answer.shape[1] :]
            hits = gives_answer(task, logits, counterfactuals.answer, counterfactuals)
            return hits.mean(where=has_answer(counterfactuals) & (test_positions >= 0))

        rows = {}
        runs = (
            self._vectors(model, examples, positions),
            self._vectors(model, counterfactuals, test_positions),
        )
        for (layer, site, vectors), (_, _, new) in zip(*runs, strict=True):
            classifier, accuracy = self._fit_and_test(task, vectors, labels)
            basis = self._leading_directions(classifier)
            key, is_found = seeded_key(layer), basis.any(axis=0, keepdims=True)
            random = jnp.linalg.qr(jax.random.normal(key, basis.shape))[0] * is_found
            rows[layer] = {
                "subspace_basis": basis.T,
                "subspace_point": (vectors[1::2] - classifier.mean[None]) @ basis,
                "subspace_rank": is_found.sum(),
                "subspace_accuracy": accuracy,
                "subspace_moved": moved_share(site, new, basis),
                "random_moved": moved_share(site, new, random),
                "whole_moved": moved_share(site, new, None),
            }
        stacked = jax.tree.map(lambda *layers: jnp.stack(layers), *rows.values())
        axes = {
            "subspace_basis": ["direction", "feature"],
            "subspace_point": ["example", "direction"],
        }
        return {
            name: Labelled(values, ["layer", *axes.get(name, [])], {"layer": list(rows)})
            for name, values in stacked.items()
        } | {"subspace_label": Labelled(labels[1::2, 0], ["example"])}

    def _leading_directions(self, classifier: Classifier) -> Float[Array, "feature rank"]:
        # Adding one vector to every class changes no prediction, so it is no part of the concept.
        is_present = jnp.broadcast_to(classifier.bias[None] > -1e8, classifier.weights.shape)
        weights = classifier.weights - classifier.weights.mean(-1, keepdims=True, where=is_present)
        weights = jnp.where(is_present, weights, 0).reshape(len(weights), -1)
        if self.rank > min(weights.shape):
            raise InputError(f"rank can be at most {min(weights.shape)} here, not {self.rank}.")
        directions, strengths, _ = _svd(weights)
        return (directions * (strengths > 1e-4 * strengths[0])[None])[:, : self.rank]
