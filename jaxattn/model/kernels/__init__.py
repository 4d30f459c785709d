"""The one seam behind which the model's arithmetic is tuned. `plain` has the formulas."""

from dataclasses import dataclass

from jaxattn.model.kernels.batch_last import BatchLast
from jaxattn.model.kernels.by_token import ByToken
from jaxattn.model.kernels.one_hot import OneHotEmbedding
from jaxattn.model.kernels.plain import Kernels

__all__ = ["CpuKernels", "Kernels", "OneHotEmbedding"]

_LEAST_BATCH = 16
_MOST_POSITIONS = 64  # Outside these, `BatchLast` does not pay.


@dataclass(frozen=True)
class CpuKernels(Kernels):
    """Kernels for a small model on a CPU. `own_gradients` is that of `BatchLast`."""

    own_gradients: bool = False

    def for_gradients(self) -> Kernels:
        return CpuKernels(self.precision, own_gradients=True)

    def for_pass(self, batch: int, length: int) -> Kernels:
        if batch >= _LEAST_BATCH and length <= _MOST_POSITIONS and self.precision != "bfloat16":
            return _ByTokenAndBatchLast(own_gradients=self.own_gradients)
        return ByToken(self.precision)


@dataclass(frozen=True)
class _ByTokenAndBatchLast(ByToken, BatchLast):
    pass
