"""Gradient clipping over dense and sparse gradients together."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fastfm.dispatch.backends import backend_for, backend_module
from fastfm.optim.gradients import check_sparse, entries


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, with each sparse gradient counted as its dense form.

    Returns the norm before clipping.
    """
    if not float(norm_type) > 0:
        raise ValueError(f"norm_type must be positive, got {norm_type}")
    dense, sparse_values, totals = [], [], []
    for param in [parameters] if isinstance(parameters, Tensor) else parameters:
        grad = param.grad
        if grad is None:
            continue
        if grad.layout == torch.strided:
            dense.append(param)
            totals.append(grad)
        else:
            check_sparse(param, grad)
            rows, values, table = entries(grad, param)
            sparse_values.append(values)
            totals.append(backend_module("optim", backend_for(param)).summed(table, rows, values))
    norm = torch.nn.utils.get_total_norm(
        [each for each in totals if each.numel()], norm_type, error_if_nonfinite
    )
    torch.nn.utils.clip_grads_with_norm_(dense, max_norm, norm)
    if sparse_values:
        scale = (max_norm / (norm + 1e-6)).clamp(max=1)
        for values in sparse_values:
            values.mul_(scale.to(values.device))
    return norm
