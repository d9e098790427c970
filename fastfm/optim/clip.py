"""Gradient clipping over dense and sparse gradients together."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fastfm.common.torch_internals import sparse_parts
from fastfm.optim.gradients import check_sparse, entries, row_code_for


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for dense and sparse gradients together, of any shapes.

    A sparse gradient counts as its dense form would, and stays sparse. It is replaced and not scaled in
    place, as is a dense gradient that shares memory with another, so read `param.grad` again afterwards.

    Returns:
        The norm of all the gradients before clipping, as a tensor of one number.

    Example:
        >>> table = torch.nn.Embedding(3, 1, sparse=True)
        >>> table(torch.tensor([0, 0, 0, 2, 2, 2, 2])).sum().backward()  # the gradients are 3, none and 4
        >>> fastfm.optim.clip_grad_norm_(table.parameters(), max_norm=1.0)
        tensor(5.)
        >>> table.weight.grad.to_dense().flatten()
        tensor([0.6000, 0.0000, 0.8000])
    """
    if not float(norm_type) > 0:
        raise ValueError(f"norm_type must be positive, got {norm_type}")
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    grads = {param: param.grad for param in given if param.grad is not None}  # a tied parameter counts once
    totals = []
    for param, grad in grads.items():
        if grad.layout != torch.strided:
            check_sparse(param, grad)
            rows, values, table = entries(grad, param)
            grad = row_code_for(param).summed(table, rows, values)
        if grad.numel():
            totals.append(grad)
    norm = torch.nn.utils.get_total_norm(totals, norm_type, error_if_nonfinite)
    # Autograd may give several parameters one memory, as it does the tables of `user(u) + item(i)`.
    # Such gradients are replaced, since scaling each in place would scale them all several times.
    shared = _sharing_memory(grads)
    if shared:
        scale = (max_norm / (norm + 1e-6)).clamp(max=1)
        for param in shared:
            param.grad = _scaled(grads.pop(param), scale)
    torch.nn.utils.clip_grads_with_norm_(list(grads), max_norm, norm)
    return norm


def _sharing_memory(grads: dict[Tensor, Tensor]) -> list[Tensor]:
    """The parameters whose gradient is sparse, or overlaps another's."""
    shared: list[Any] = []
    spans = []
    for param, grad in grads.items():
        if grad.is_sparse:
            shared.append(param)
            grad = sparse_parts(grad)[1]
        if type(grad) is Tensor and grad.numel():  # FSDP's shards have no address, and never overlap
            spans.append((grad.data_ptr(), grad.data_ptr() + grad.nbytes, param))
    spans.sort(key=lambda span: span[0])
    reach, holder = 0, None
    for start, end, param in spans:
        if start < reach:
            shared += [holder, param]
        if end > reach:
            reach, holder = end, param
    return list(dict.fromkeys(shared))


def _scaled(grad: Tensor, scale: Tensor) -> Tensor:
    if not grad.is_sparse:
        return grad * scale.to(grad.device)
    indices, values = sparse_parts(grad)  # torch's own product would coalesce, and wait for the device
    return torch.sparse_coo_tensor(
        indices,
        _scaled(values, scale),
        grad.shape,
        device=grad.device,
        check_invariants=False,
        is_coalesced=grad.is_coalesced(),
    )
