"""What can be read linearly from an activation, and the subspace that holds it.

Both probes fit on the even-numbered examples and test on the odd ones, afresh for each model.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int, PRNGKeyArray
from pydantic import Field, NonNegativeFloat, PositiveInt

from jaxattn.errors import InputError, suggest
from jaxattn.examples import ABSTAIN, Example
from jaxattn.model import Edit, Model
from jaxattn.model.contract import Params
from jaxattn.probes.behaviour import gives_answer
from jaxattn.probes.contract import Labelled, Measurements
from jaxattn.probes.counterfactuals import (
    SelectiveProbe,
    counterfactuals_of,
    has_answer,
    map_over_examples,
)
from jaxattn.probes.sites import last_in_role, sites_named
from jaxattn.runtime.randomness import seeded_key
from jaxattn.tasks import Task

Basis = Float[Array, "feature rank"]
ShareAndError = tuple[Float[Array, ""], Float[Array, ""]]  # The error is the standard error.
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
        """Return the share of the labels that it gets right, among those that do not abstain."""
        logits = jnp.tensordot(vectors - self.mean[None], self.weights, 1) + self.bias[None]
        return (logits.argmax(axis=-1) == labels).mean(where=labels != ABSTAIN)


def fit(
    vectors: Float[Array, "batch feature"],
    labels: Int[Array, "batch slot"],
    classes: int,
    components: int | None,
    penalty: float | Float[Array, ""],
) -> Classifier:
    """Fit softmax regression on the leading principal components, with an L1 penalty, by FISTA."""
    targets = jax.nn.one_hot(labels, classes)  # All zero where the label abstains.
    has_label = targets.sum(axis=-1, keepdims=True)
    is_used = has_label.any(axis=1)  # The other examples must not shape the components.
    count = jnp.maximum(is_used.sum(), 1)
    mean = vectors.sum(axis=0, where=is_used) / count
    centred = jnp.where(is_used, vectors - mean[None], 0)
    variances, axes = _eigh(centred.T @ centred / jnp.maximum(count - 1, 1))
    # Loud components are scaled down to the median one, or they would drown the rest. No variance
    # is then above 1, so a step of 1 is stable.
    floor = jnp.maximum(jnp.median(variances), 1e-6 * variances[-1] + 1e-12)
    scales = jax.lax.rsqrt(jnp.maximum(variances, floor))
    basis = axes * scales[None]
    basis = basis[:, -(components or 0) :]
    inputs = centred @ basis
    initial_bias = jnp.where(targets.any(axis=0), 0, -1e9)

    def step(index: Array, state: tuple) -> tuple:
        current, previous = state
        momentum = index / (index + 3)
        weights, bias = jax.tree.map(
            lambda now, then: now + momentum * (now - then), current, previous
        )
        shares = jax.nn.softmax(jnp.tensordot(inputs, weights, 1) + bias[None])
        errors = shares * has_label - targets
        errors /= jnp.maximum(has_label.sum(axis=0, keepdims=True), 1)
        weights = weights - jnp.tensordot(inputs.T, errors, 1)
        weights = jnp.sign(weights) * jnp.maximum(jnp.abs(weights) - penalty, 0)
        bias = bias - errors.sum(axis=0)
        return (weights, bias), current

    initial_weights = jnp.zeros((basis.shape[1], *initial_bias.shape))
    start = (initial_weights, initial_bias)
    (weights, bias), _ = jax.lax.fori_loop(0, _FIT_STEPS, step, (start, start))
    return Classifier(mean=mean, weights=jnp.tensordot(basis, weights, 1), bias=bias)


class LinearProbe(SelectiveProbe):
    """Measure how well a concept can be read linearly from each layer's activation.

    A classifier is fitted on the even-numbered examples and tested on the odd ones, afresh for each
    model and layer. It is softmax regression with an L1 penalty, fitted by 300 steps of FISTA.
    Principal components above the median variance are first scaled down to it.

    The result is `probe_accuracy`, by layer. For a concept that is a vector of labels, it is the
    mean over all of them. Its baseline is `probe_accuracy_untrained`: the same for the model with
    untrained weights, which can carry a concept too.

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

    name = "linear_probe"
    examples: PositiveInt | None = 2048
    concept: str = "answer"
    site: str = "output"
    at: str | None = None
    components: PositiveInt | None = None
    penalty: NonNegativeFloat = 1e-4

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        return {"probe_accuracy": self._accuracies(model, task, examples, self.penalty)}

    def _untrained(
        self, model: Model, task: Task, examples: Example, init_key: PRNGKeyArray | None
    ) -> Measurements:
        untrained = _with_first_weights(model, init_key)
        return {"probe_accuracy": self._accuracies(untrained, task, examples, self.penalty)}

    def _positions(self, task: Task, examples: Example) -> Int[Array, " batch"]:
        """Return the position to read in each example, or -1 where an example lacks the role."""
        if self.at is None:
            return examples.query_positions()
        return last_in_role(map_over_examples(task.roles, examples), self.at)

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
    ) -> dict[str, Float[Array, "batch feature"]]:
        """Read each example at its position, by site."""
        activations = model(examples).activations
        vectors = {}
        for site in sites_named(self.site, activations).values():
            if activations[site].ndim != 3:
                raise InputError(f"Probe {self.name} needs a site without heads, such as output.")
            vectors[site] = activations[site][jnp.arange(len(examples)), positions]
        return vectors

    def _fit_and_test(
        self,
        task: Task,
        vectors: Float[Array, "batch feature"],
        labels: Int[Array, "batch slot"],
        penalty: float | Float[Array, ""],
    ) -> tuple[Classifier, Float[Array, ""]]:
        """Fit a classifier on the even-numbered examples, and find its accuracy on the odd ones."""
        classes = max(len(task.vocabulary), len(task.outputs))
        classifier = fit(vectors[::2], labels[::2], classes, self.components, penalty)
        accuracy = classifier.accuracy(vectors[1::2], labels[1::2])
        return classifier, jnp.where(labels.max() < classes, accuracy, jnp.nan)

    def _accuracies(self, model: Model, task: Task, examples: Example, penalty: float) -> Labelled:
        labels = self._labels(task, examples)
        positions = self._positions(task, examples)
        by_site = self._vectors(model, examples, positions)

        def accuracy_of(vectors: Float[Array, "batch feature"]) -> Float[Array, ""]:
            _, accuracy = self._fit_and_test(task, vectors, labels, penalty)
            return accuracy

        accuracies = jax.lax.map(accuracy_of, jnp.stack(list(by_site.values())))
        layers = list(sites_named(self.site, by_site))
        return Labelled(accuracies, ["layer"], {"layer": layers})


def _with_first_weights(model: Model, init_key: PRNGKeyArray | None) -> Model:
    @jax.jit  # So that the forward pass by which Flax finds the shapes is not run.
    def draw(key: PRNGKeyArray) -> Params:
        return Model.init(model.architecture, model.signature, key).params

    if init_key is None:
        init_key = seeded_key(0)
    return model.with_params(draw(init_key))


class Subspace(LinearProbe):
    """Find the subspace that holds a concept, and test whether the model's answer depends on it.

    A classifier is fitted in each layer as for `LinearProbe`, and its leading directions make an
    orthonormal basis U. On the tested examples, the activation h is then replaced by
    `h + U U^T (h' - h)`, where h' comes from a counterfactual. The results, by layer, are:

    - `subspace_accuracy`: the accuracy of the classifier. `subspace_accuracy_untrained` is that of
      one fitted to the model with untrained weights, under the weakest penalty.
    - `subspace_penalty`: the penalty under which it was fitted.
    - `subspace_basis`: the directions of U.
    - `subspace_rank`: how many were found. If that is below `rank`, the others are zero.
    - `subspace_moved`: the share of answers that are the counterfactual's after the swap.
    - `random_moved` and `whole_moved`: the same share after a swap within one random subspace of
      equal rank, and after a swap of the whole vector.
    - `subspace_point`: each tested example's coordinates along the basis. With each one's
      `subspace_label`, this is what `jaxattn.report.plot_subspace` draws.

    Attributes:
        penalty: The strength of the L1 penalty on the classifier's weights. If it is not set, each
            layer takes the weakest of `penalties` whose swap moves as many answers as the best, to
            within two standard errors. The tested examples have no part in that choice.
        penalties: The strengths from which the penalty is chosen.
        rank: The number of the classifier's leading directions that span the subspace.
        counterfactual: The name of the task's counterfactual from which the swapped values come, or
            `other_example`, which every task has. If it is not set, it is the task's first.
    """

    name = "subspace"
    penalty: NonNegativeFloat | None = None  # type: ignore[assignment]
    penalties: tuple[NonNegativeFloat, ...] = Field(default=(1e-4, 1e-3, 1e-2, 1e-1), min_length=1)
    rank: PositiveInt = 9
    counterfactual: str | None = None

    def unused(self) -> dict[str, str]:
        return {} if self.penalty is None else {"penalties": f"penalty={self.penalty}"}

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        labels = self._labels(task, examples)
        positions = self._positions(task, examples)
        # The even-numbered examples are halved again, to fit under each penalty and to choose one.
        choosing = self._swaps(model, task, examples[2::4])
        testing = self._swaps(model, task, examples[1::2])
        by_site = self._vectors(model, examples, positions)
        rows = {}
        for layer, site in sites_named(self.site, by_site).items():
            vectors = by_site[site]
            penalty = self._penalty(task, vectors[::2], labels[::2], partial(choosing, site))
            classifier, accuracy = self._fit_and_test(task, vectors, labels, penalty)
            basis = self._leading_directions(classifier)
            is_found = basis.any(axis=0, keepdims=True)
            noise = jax.random.normal(seeded_key(layer), basis.shape)
            random_basis = jnp.linalg.qr(noise).Q * is_found
            subspace_moved, _ = testing(site, basis)
            random_moved, _ = testing(site, random_basis)
            whole_moved, _ = testing(site, None)
            rows[layer] = {
                "subspace_basis": basis.T,
                "subspace_point": (vectors[1::2] - classifier.mean[None]) @ basis,
                "subspace_rank": is_found.sum(),
                "subspace_accuracy": accuracy,
                "subspace_penalty": penalty,
                "subspace_moved": subspace_moved,
                "random_moved": random_moved,
                "whole_moved": whole_moved,
            }

        stacked = jax.tree.map(lambda *layers: jnp.stack(layers), *rows.values())
        inner_axes = {
            "subspace_basis": ["direction", "feature"],
            "subspace_point": ["example", "direction"],
        }
        results = {}
        for name, values in stacked.items():
            axes = ["layer", *inner_axes.get(name, [])]
            results[name] = Labelled(values, axes, {"layer": list(rows)})
        results["subspace_label"] = Labelled(labels[1::2, 0], ["example"])
        return results

    def _untrained(
        self, model: Model, task: Task, examples: Example, init_key: PRNGKeyArray | None
    ) -> Measurements:
        untrained = _with_first_weights(model, init_key)
        weakest = self._candidates()[0]
        return {"subspace_accuracy": self._accuracies(untrained, task, examples, weakest)}

    def _candidates(self) -> list[float]:
        return sorted(self.penalties) if self.penalty is None else [self.penalty]

    def _swaps(
        self, model: Model, task: Task, examples: Example
    ) -> Callable[[str, Basis | None], ShareAndError]:
        """Return a function from a site and a basis to the share of these answers that move."""
        # Made from these examples alone, or `other_example` would bring in those of the fit.
        others = counterfactuals_of(task, examples, self.counterfactual)
        positions = self._positions(task, examples)
        donated = self._vectors(model, others, positions)
        mask = jax.nn.one_hot(positions, examples.tokens.shape[1], dtype=bool)[..., None]
        counts = has_answer(others) & (positions >= 0)

        def moved(site: str, basis: Basis | None) -> ShareAndError:
            edit = Edit(site, donated[site][:, None], mask=mask, basis=basis)
            logits = model(examples, edits=[edit]).logits[:, -examples.answer.shape[1] :]
            share = gives_answer(task, logits, others.answer, others).mean(where=counts)
            error = jnp.sqrt(share * (1 - share) / counts.sum())
            return share, error

        return moved

    def _penalty(
        self,
        task: Task,
        vectors: Float[Array, "batch feature"],
        labels: Int[Array, "batch slot"],
        moved: Callable[[Basis], ShareAndError],
    ) -> Float[Array, ""]:
        """Choose by the swap, since accuracy is as high along directions that the model ignores."""
        candidates = jnp.float32(self._candidates())
        if len(candidates) == 1:
            return candidates[0]

        def moved_under(penalty: Float[Array, ""]) -> ShareAndError:
            classifier, _ = self._fit_and_test(task, vectors, labels, penalty)
            return moved(self._leading_directions(classifier))

        shares, errors = jax.lax.map(moved_under, candidates)
        best = jnp.argmax(shares)
        is_as_good = shares >= shares[best] - 2 * errors[best]
        return candidates[jnp.argmax(is_as_good)]

    def _leading_directions(self, classifier: Classifier) -> Basis:
        # Adding one vector to every class changes no prediction, so it is no part of the concept.
        is_present = jnp.broadcast_to(classifier.bias[None] > -1e8, classifier.weights.shape)
        weights = classifier.weights - classifier.weights.mean(-1, keepdims=True, where=is_present)
        weights = jnp.where(is_present, weights, 0).reshape(len(weights), -1)
        if self.rank > min(weights.shape):
            raise InputError(f"rank can be at most {min(weights.shape)} here, not {self.rank}.")
        directions, strengths, _ = _svd(weights)
        is_found = strengths > 1e-4 * strengths[0]
        directions = directions * is_found[None]
        return directions[:, : self.rank]
