"""Opening a sparse gradient for the backend that applies it.

A backend's `optim` module, like `fastfm.optim.plain`, has

    summed(table, rows, values)    `[m, ...]`: each touched row's total once, and perhaps rows of zeros
    update(rule, table, rows, values, moments, step, roundings, settings_on)

where `rule` is "sgd", "adagrad", "rowwise", "adam" or "ftrl", and `settings_on(device)` holds the
`StepSettings`. It may also have `update_all(updates)`, which takes those arguments for several tables.
"""

import math
from types import ModuleType

import torch
from torch import Tensor

from fastfm.common.torch_internals import sparse_parts
from fastfm.dispatch.backends import choose, forced_backend
from fastfm.optim import plain


def row_code_for(table: Tensor) -> ModuleType:
    backend = choose(forced_backend(), "optim", table, (table,))
    return plain if backend is None else backend.modules["optim"]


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


def check_shapes(param: Tensor, grad: Tensor, moments: list[Tensor]) -> None:
    """Kernels trust these, and `.data =` can change a table's."""
    if grad.shape != param.shape or any(each.shape not in (param.shape, param.shape[:1]) for each in moments):
        raise ValueError(
            f"a table now has shape {list(param.shape)}, but its gradient and its optimizer's state have "
            f"{[list(each.shape) for each in (grad, *moments)]}: make the optimizer again"
        )


def entries(grad: Tensor, *tables: Tensor) -> tuple[Tensor, ...]:
    """`[n]` rows and `[n, ...]` values, then each of `tables` shaped so that those rows index it."""
    indices, values = sparse_parts(grad)
    rows, axes = indices[0], indices.shape[0]
    if axes == 1:
        return rows, values, *tables
    for axis in range(1, axes):
        rows = rows * grad.shape[axis] + indices[axis]
    return rows, values, *(table.view(math.prod(grad.shape[:axes]), *grad.shape[axes:]) for table in tables)
