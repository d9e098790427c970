"""CIN is one matrix product, which torch runs on a piece of the batch's outer products at a time.

Pieces are `[.., b * D]`: every (sample, d) is a column, so that all the elementwise work runs along rows.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.pieces import pieces
from fastfm.kernels.cpu import dense
from fastfm.kernels.cpu.sending import Sender
from fastfm.lookups.lookup import Embeddings, Lookup


def _columns(tensor: Tensor, real: torch.dtype) -> Tensor:
    """`[b, N, D]` to `[N, b * D]`."""
    return tensor.transpose(0, 1).to(real).flatten(1)


def _pieces(x: Embeddings, hidden: Tensor | None, weight: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    real = sum_dtype(x.dtype)
    if isinstance(x, Lookup):
        rows = torch.empty(x.shape, dtype=real, device=x.device)
        dense.forward([rows], x)
    else:
        rows = x
    for samples in pieces(x.shape[0], weight.shape[1:].numel() * x.shape[2] // 4, x.device):
        left = _columns(rows[samples], real)
        yield samples, left, left if hidden is None else _columns(hidden[samples], real)


def forward(
    outputs: list[Tensor],
    x: Embeddings,
    hidden: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    options: tuple,
) -> None:
    out, matrix = outputs[0], weight.to(sum_dtype(x.dtype)).flatten(1)
    for samples, left, right in _pieces(x, hidden, weight):
        sums = matrix @ (left[:, None] * right).flatten(0, 1)
        sums = sums if bias is None else sums.add_(bias[:, None])
        out[samples] = sums.unflatten(1, (-1, out.shape[2])).transpose(0, 1)


def backward(
    grad: Tensor,
    outputs: list[Tensor],
    gradients: list[Any],
    x: Embeddings,
    hidden: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    options: tuple,
) -> None:
    of_x, of_hidden, of_weight, of_bias = gradients
    real, dim = sum_dtype(x.dtype), grad.shape[2]
    sender, matrix = Sender(of_x, x, real), weight.to(real).flatten(1)
    total = torch.zeros_like(matrix)
    for samples, left, right in _pieces(x, hidden, weight):
        slopes = _columns(grad[samples], real)
        if of_weight is not None:
            total.addmm_(slopes, (left[:, None] * right).flatten(0, 1).t())
        if of_x is None and of_hidden is None:
            continue
        of_products = (matrix.t() @ slopes).unflatten(0, weight.shape[1:])
        of_left, of_right = (of_products * right).sum(1), (of_products * left[:, None]).sum(0)
        if of_hidden is not None:
            of_hidden[samples] = of_right.unflatten(1, (-1, dim)).transpose(0, 1)
        if of_x is not None:
            sender.add(
                (of_left + of_right if hidden is None else of_left).unflatten(1, (-1, dim)).transpose(0, 1),
                samples,
            )
    sender.finish()
    if of_weight is not None:
        of_weight.copy_(total.view(weight.shape))
    if of_bias is not None:
        of_bias.copy_(grad.sum((0, 2), dtype=real))
