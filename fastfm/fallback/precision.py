"""When a matrix product may stand in for an op that is not one."""

import torch
from torch import Tensor


def has_exact_cpu_matmul(tensor: Tensor) -> bool:
    """False where torch's flag lets matrix products round their inputs, as it has no say over other ops."""
    flags = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return tensor.is_cpu and flags.fp32_precision in ("none", "ieee")
