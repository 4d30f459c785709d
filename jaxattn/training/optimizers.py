"""Optimisers, as settings that build an optax transformation."""

from abc import abstractmethod
from typing import Annotated, Any

import jax
import optax
from jax.typing import ArrayLike
from pydantic import Field, PositiveFloat

from jaxattn.errors import InputError
from jaxattn.model import Params
from jaxattn.settings import Component, Traced
from jaxattn.training.schedule_free import schedule_free_average

Decay = Annotated[float, Field(ge=0, lt=1)]


class Optimizer(Component):
    """The settings of an optimiser, and the optax transformation that they describe.

    Give one as `train.optimizer`. It is built anew at each step with that step's learning rate, so
    its state holds no schedule, and a fork can change the schedule. `check_optimizer` tests it.

    Example:
        >>> import jaxattn, optax
        >>> class Lion(jaxattn.Optimizer):
        ...     def build(self, learning_rate, weight_decay):
        ...         return optax.lion(learning_rate, weight_decay=weight_decay)
        >>> jaxattn.check_optimizer(Lion())
    """

    default_name = "adamw"

    @abstractmethod
    def build(
        self, learning_rate: ArrayLike, weight_decay: ArrayLike
    ) -> optax.GradientTransformation:
        """Return any optax transformation. Its gradients are clipped already, by `train.clip_norm`.

        Args:
            learning_rate: This step's rate under `train.schedule`, as a traced number.
            weight_decay: `train.weight_decay`, as a traced number.
        """

    def evaluation_params(self, opt_state: optax.OptState, params: Params) -> Params:
        """Return the weights that are measured, stored and replayed.

        By default they are the `params` that are trained, or their average if the state is that of
        `optax.contrib.schedule_free`. Override it for another average that the state keeps.

        Args:
            opt_state: The state of the transformation from `build`, after an update.
            params: The weights after that update, at which the next gradient is taken.
        """
        return schedule_free_average(opt_state, params)


class AdamW(Optimizer):
    """Adam with decoupled weight decay.

    Attributes:
        beta1: The decay of the gradient's running mean.
        beta2: The decay of the running mean of its square.
        epsilon: What is added to the root of that mean before dividing by it.
    """

    name = "adamw"
    beta1: Traced[Decay] = 0.9
    beta2: Traced[Decay] = 0.98
    epsilon: Traced[PositiveFloat] = 1e-8

    def build(
        self, learning_rate: ArrayLike, weight_decay: ArrayLike
    ) -> optax.GradientTransformation:
        return optax.adamw(
            learning_rate, self.beta1, self.beta2, self.epsilon, weight_decay=weight_decay
        )


class SGD(Optimizer):
    """Gradient descent. Weight decay is decoupled from the momentum, as in AdamW.

    Attributes:
        momentum: The decay of the running sum of gradients. 0 is plain descent.
    """

    name = "sgd"
    momentum: Traced[Decay] = 0.0

    def build(
        self, learning_rate: ArrayLike, weight_decay: ArrayLike
    ) -> optax.GradientTransformation:
        return optax.chain(
            optax.trace(self.momentum),
            optax.add_decayed_weights(weight_decay),
            optax.scale_by_learning_rate(learning_rate),
        )


class LBFGS(Optimizer):
    """L-BFGS on a fixed batch. The rate is the first step that its line search tries.

    It needs `fixed_batch: true`, `clip_norm: null` and `weight_decay: 0`.

    Attributes:
        memory: How many past steps its estimate of the curvature uses.
    """

    name = "lbfgs"
    memory: int = Field(default=10, ge=1, le=1000)

    def build(
        self, learning_rate: ArrayLike, weight_decay: ArrayLike
    ) -> optax.GradientTransformation:
        # Without a tolerance, every step after convergence would search 20 times through rounding.
        search = optax.scale_by_zoom_linesearch(20, tol=1e-10, initial_guess_strategy="one")
        return optax.lbfgs(learning_rate, self.memory, linesearch=search)


class Muon(Optimizer):
    """Muon on the hidden matrices, and on the rest AdamW with Nesterov momentum.

    A hidden matrix is a two-dimensional `kernel` in any module but one named `readout`.

    Attributes:
        momentum: The momentum of the hidden matrices.
        adam_rate_ratio: AdamW's rate, as a share of the learning rate.
        beta1: AdamW's decay of the gradient's running mean.
        beta2: AdamW's decay of the running mean of its square.
        orthogonalise: If false, the hidden matrices are left to that AdamW too.
    """

    name = "muon"
    momentum: Traced[Decay] = 0.95
    adam_rate_ratio: Traced[PositiveFloat] = 0.6
    beta1: Traced[Decay] = 0.9
    beta2: Traced[Decay] = 0.98
    orthogonalise: bool = True

    def build(
        self, learning_rate: ArrayLike, weight_decay: ArrayLike
    ) -> optax.GradientTransformation:
        return optax.contrib.muon(
            learning_rate,
            beta=self.momentum,
            weight_decay=weight_decay,
            adam_b1=self.beta1,
            adam_b2=self.beta2,
            adam_weight_decay=weight_decay,
            adam_learning_rate=learning_rate * self.adam_rate_ratio,
            muon_weight_dimension_numbers=self._dimensions,
        )

    def _dimensions(self, params: Any) -> Any:
        def of_one(path: tuple, array: Any) -> optax.contrib.MuonDimensionNumbers | None:
            names = [entry.key for entry in path]
            first = names[0]
            last = names[-1]
            is_kernel = last == "kernel" and first != "position" and "readout" not in names
            is_hidden = is_kernel or first == last in ("query_key", "value")  # As in `pair_block`.
            is_chosen = self.orthogonalise and is_hidden and getattr(array, "ndim", 2) == 2
            return optax.contrib.MuonDimensionNumbers() if is_chosen else None

        dimensions = jax.tree.map_with_path(of_one, params)
        if self.orthogonalise and not jax.tree.leaves(dimensions):
            raise InputError("muon finds no hidden `kernel` matrix in this model. Choose adamw.")
        return dimensions
