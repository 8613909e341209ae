"""The batch-invariant tensor-core kernels of the fused decode step."""

from .attention import MmaAttention
from .matmul import Matmul, NormRows

__all__ = ["Matmul", "MmaAttention", "NormRows"]
