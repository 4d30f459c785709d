"""The one seam behind which the model's arithmetic is tuned. `plain` has the formulas."""

from jaxattn.model.kernels.cpu import CpuKernels
from jaxattn.model.kernels.one_hot import OneHotEmbedding
from jaxattn.model.kernels.plain import Kernels

__all__ = ["CpuKernels", "Kernels", "OneHotEmbedding"]
