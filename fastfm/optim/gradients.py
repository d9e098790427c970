"""Opening a sparse gradient for the backend that applies it.

A backend is `fastfm.kernels.gpu.optim` or `fastfm.fallback.optim`, with

    summed(table, rows, values)    `[m, ...]`: each touched row's total once, and perhaps rows of zeros
    update(rule, table, rows, values, moments, step, roundings, settings)
"""

import math

import torch
from torch import Tensor


def check_sparse(param: Tensor, grad: Tensor) -> None:
    if not grad.is_sparse:
        raise TypeError(f"a gradient must be dense or sparse COO, got {grad.layout}")
    if param.dtype == torch.float16:
        raise TypeError(
            "a table with sparse gradients must be float32, bfloat16 or float64, got float16 of shape "
            f"{list(param.shape)}, whose range is too narrow for gradients and their squares"
        )
    if not param.is_contiguous() and (param.ndim > 3 or grad.sparse_dim() != 1):
        raise ValueError(
            "a table with sparse gradients must be contiguous, or have at most three dimensions and "
            f"gradients by row; got shape {list(param.shape)} and strides {list(param.stride())}"
        )


def entries(grad: Tensor, *tables: Tensor) -> tuple[Tensor, ...]:
    """`[n]` rows and `[n, ...]` values, then each of `tables` shaped so that those rows index it."""
    indices, values = grad._indices(), grad._values()
    rows, axes = indices[0], indices.shape[0]
    if axes == 1:
        return rows, values, *tables
    for axis in range(1, axes):
        rows = rows * grad.shape[axis] + indices[axis]
    return rows, values, *(table.view(math.prod(grad.shape[:axes]), *grad.shape[axes:]) for table in tables)
