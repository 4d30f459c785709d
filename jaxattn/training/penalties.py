"""Terms that are added to the task's loss: the contract, and those for the heads' attention."""

from abc import abstractmethod
from typing import Annotated, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int
from pydantic import Field, PositiveFloat, PositiveInt
from pydantic.alias_generators import to_snake

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.model.heads import HeadList, heads_among
from jaxattn.probes import Scores
from jaxattn.probes.contract import by_layer
from jaxattn.probes.sites import are_distributions, unpadded
from jaxattn.settings import Component, Traced
from jaxattn.training.timed import Timed


class Penalty(Timed, Component):
    """A term of the training objective: the task's loss plus `weight * value` for each penalty.

    List penalties under `train.penalties`. `run.training_log` holds each one's unweighted value at
    every step, as `penalty_<label>`, also where it does not act. `check_penalty` tests one.

    Attributes:
        weight: The factor on the penalty's value. At 0 it is only logged, as for a control.
        label: Its name in the log. By default that of its class, in snake case.

    Example:
        >>> import jaxattn, jax.numpy as jnp
        >>> class SmallOutputs(jaxattn.Penalty):
        ...     def value(self, model, activations, batch, step):
        ...         return jnp.mean(activations["layer_0.head_output"] ** 2)
        >>> SmallOutputs(weight=0.1).log_name
        'penalty_small_outputs'
    """

    weight: Traced[float] = 1.0
    label: str | None = Field(default=None, pattern=r"^\w+$")

    reads_activations: ClassVar[bool] = True  # Else the last layer is run at the answers only.

    @abstractmethod
    def value(
        self, model: Model, activations: dict[str, Array], batch: Example, step: Int[Array, ""]
    ) -> Float[Array, ""]:
        """Compute the penalty. This runs under `jit`, `vmap` and `grad`.

        Args:
            model: The network with its present weights. It can be run again, under edits too.
            activations: Every site, at every position, of the pass that gives the task's loss.
            batch: The training examples of that pass.
            step: The step that this update leads to, counting from 1.

        Returns:
            One number. Make it a mean over the batch, so that it does not grow with the batch.
        """

    @property
    def log_name(self) -> str:
        """The name of this penalty's value in `run.training_log`."""
        return f"penalty_{self.label or to_snake(type(self).__name__.partition('#')[0])}"

    def acts_at(self, step: Int[Array, ""]) -> Bool[Array, ""]:
        """Return whether the penalty takes part in the update that leads to `step`."""
        return jnp.logical_and(self.is_due(step), self.weight != 0)


class HeadPenalty(Penalty):
    """A penalty that is a mean over some heads.

    Attributes:
        heads: The heads, as in `[[layer, head], ...]`. By default all.
    """

    heads: Traced[Annotated[HeadList, Field(min_length=1)] | None] = None

    def _mean(self, values: Float[Array, "layer head"]) -> Float[Array, ""]:
        if self.heads is None:
            return values.mean()
        layers, count = values.shape
        chosen = [heads_among(self.heads, layer, count) for layer in range(layers)]
        return values.mean(where=jnp.stack(chosen))


class _ScorePenalty(HeadPenalty):
    """A penalty on the head scores. The weights of the pairs of slots count as constants.

    Attributes:
        examples: How many examples of each batch are scored.
        temperature: That of the probe `scores`. A higher one spreads the gradient over more pairs.
        query: The position whose attention is scored, as in that probe.
    """

    examples: PositiveInt = 16
    temperature: PositiveFloat = 0.1
    query: int = -1

    reads_activations = False

    def _lean(self, model: Model, batch: Example) -> Float[Array, ""]:
        """The heads' mean positional score minus their mean symbolic score."""
        probe = Scores(shuffles=0, temperature=self.temperature, query=self.query)
        scores = probe.of(model, batch[: self.examples])
        return self._mean(scores["positional"].values - scores["symbolic"].values)


class Positional(_ScorePenalty):
    """Push heads toward attending by position: their symbolic score minus their positional one."""

    name = "positional"

    def value(
        self, model: Model, activations: dict[str, Array], batch: Example, step: Int[Array, ""]
    ) -> Float[Array, ""]:
        return -self._lean(model, batch)


class Symbolic(_ScorePenalty):
    """Push heads toward attending by symbol: their positional score minus their symbolic one."""

    name = "symbolic"

    def value(
        self, model: Model, activations: dict[str, Array], batch: Example, step: Int[Array, ""]
    ) -> Float[Array, ""]:
        return self._lean(model, batch)


class Entropy(HeadPenalty):
    """The mean entropy of the heads' attention in nats. A negative weight spreads it out."""

    name = "entropy"

    def value(
        self, model: Model, activations: dict[str, Array], batch: Example, step: Int[Array, ""]
    ) -> Float[Array, ""]:
        layers = model.attention_layers()
        if layers and not are_distributions(layers):
            raise InputError(
                "The penalty entropy needs attention weights that are a distribution. Drop it, or "
                "use model.attention=softmax."
            )
        patterns = by_layer(activations, "pattern")
        entropy = -jnp.sum(patterns * jnp.log(jnp.maximum(patterns, 1e-12)), axis=-1)
        return self._mean(entropy.mean(axis=(0, 3), where=unpadded(model, batch)[:, None, None]))
