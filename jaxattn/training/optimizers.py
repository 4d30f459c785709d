"""Optimisers, as settings that build an optax transformation."""

from abc import abstractmethod
from functools import partial
from typing import Annotated, Any

import jax
import optax
from jax.typing import ArrayLike
from pydantic import Field, PositiveFloat

from jaxattn.settings import Component, Traced

Decay = Annotated[float, Field(ge=0, lt=1)]


class Optimizer(Component):
    """The transformation is rebuilt at each step with that step's rate, so its state holds no
    schedule, and a fork can change the schedule."""

    default_name = "adamw"

    @abstractmethod
    def build(self, rate: ArrayLike, weight_decay: ArrayLike) -> optax.GradientTransformation: ...


class AdamW(Optimizer):
    name = "adamw"
    beta1: Traced[Decay] = 0.9
    beta2: Traced[Decay] = 0.98
    epsilon: Traced[PositiveFloat] = 1e-8

    def build(self, rate: ArrayLike, weight_decay: ArrayLike) -> optax.GradientTransformation:
        return optax.adamw(rate, self.beta1, self.beta2, self.epsilon, weight_decay=weight_decay)


class SGD(Optimizer):
    """Weight decay is decoupled from the momentum, as in AdamW."""

    name = "sgd"
    momentum: Traced[Decay] = 0.0

    def build(self, rate: ArrayLike, weight_decay: ArrayLike) -> optax.GradientTransformation:
        return optax.chain(
            optax.trace(self.momentum),
            optax.add_decayed_weights(weight_decay),
            optax.scale_by_learning_rate(rate),
        )


class LBFGS(Optimizer):
    """L-BFGS on a fixed batch. The rate is the first step that its line search tries."""

    name = "lbfgs"
    memory: int = Field(default=10, ge=1, le=1000)

    def build(self, rate: ArrayLike, weight_decay: ArrayLike) -> optax.GradientTransformation:
        # Without a tolerance, every step after convergence would search 20 times through rounding.
        search = optax.scale_by_zoom_linesearch(20, tol=1e-10, initial_guess_strategy="one")
        return optax.lbfgs(rate, self.memory, linesearch=search)


class Muon(Optimizer):
    """Muon on the hidden matrices, and on the rest AdamW with Nesterov momentum.

    Attributes:
        adam_rate_ratio: AdamW's rate, as a share of the learning rate.
        orthogonalise: If false, the hidden matrices are left to that AdamW too.
    """

    name = "muon"
    momentum: Traced[Decay] = 0.95
    adam_rate_ratio: Traced[PositiveFloat] = 0.6
    beta1: Traced[Decay] = 0.9
    beta2: Traced[Decay] = 0.98
    orthogonalise: bool = True

    def build(self, rate: ArrayLike, weight_decay: ArrayLike) -> optax.GradientTransformation:
        return optax.contrib.muon(
            rate,
            beta=self.momentum,
            weight_decay=weight_decay,
            adam_b1=self.beta1,
            adam_b2=self.beta2,
            adam_weight_decay=weight_decay,
            adam_learning_rate=rate * self.adam_rate_ratio,
            muon_weight_dimension_numbers=partial(jax.tree.map_with_path, self._dimensions),
        )

    def _dimensions(self, path: tuple, _: Any) -> optax.contrib.MuonDimensionNumbers | None:
        """Embeddings, position tables and the readout are not hidden matrices."""
        first, last = path[0].key, path[-1].key
        in_transformer = first.startswith("layer") and last == "kernel"
        in_pair_block = first in ("query_key", "value") or (first, last) == ("mlp_in", "kernel")
        is_hidden = self.orthogonalise and (in_transformer or in_pair_block)
        return optax.contrib.MuonDimensionNumbers() if is_hidden else None
