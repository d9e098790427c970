"""The factorization machine's sum over pairs.

The usual (sum^2 - sum of squares) / 2 cancels when one field is much larger than the rest. Here the fields
are the leaves of a binary tree of sums. Each pair of fields meets in exactly one pair of siblings, so the
result is the sum of the siblings' products, and nothing is ever subtracted.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfm.fallback.linear import first_order_backward, with_first_order
from fastfm.fallback.precision import has_exact_cpu_matmul
from fastfm.gather import Lookup, Source
from fastfm.options import FMOptions
from fastfm.pieces import pieces
from fastfm.rows import part, read, sample_size
from fastfm.scatter import RowGradients

_SMALL = 2**22  # multiplications


def evaluate(x: Tensor, linear: Tensor | None, options: FMOptions) -> Tensor:
    x = read(x)
    pairs = (x[:, :-1].cumsum(1) * x[:, 1:]).sum(1)
    return pairs if options.per_dim else with_first_order(pairs.sum(1), linear)


@functools.lru_cache
def _levels(fields: int) -> list[int]:
    """How many pairs of siblings each round can add up, the root's children aside."""
    levels = []
    while fields > 2:
        levels.append(fields // 2)
        fields -= fields // 2
    return levels


def _siblings(nodes: Tensor, levels: list[int]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The even nodes and the odd, level by level; the root's children come last."""
    return nodes[::2].split_with_sizes([*levels, 1]), nodes[1::2].split_with_sizes([*levels, 1])


def _fill_tree(nodes: Tensor, rows: Tensor) -> Tensor:
    """`[2F - 2, b, D]`: the F fields, then as node F + p the sum of the siblings 2p and 2p + 1."""
    fields = rows.shape[1]
    levels = _levels(fields)
    leaves, *parents = nodes.split_with_sizes([fields, *levels])
    leaves.copy_(rows.transpose(0, 1))
    for parent, left, right in zip(parents, *_siblings(nodes, levels), strict=False):
        torch.add(left, right, out=parent)
    return nodes


def _is_small(rows: Tensor) -> bool:
    """Whether one product with an F x F mask, which subtracts nothing either, beats the tree's many calls."""
    return rows.numel() * rows.shape[1] <= _SMALL and has_exact_cpu_matmul(rows)


@functools.lru_cache
def _masks(fields: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`[F, F]`: for each field, those before it, and all but itself."""
    before = torch.ones(fields, fields, dtype=dtype, device="cpu").tril(-1)
    return before, before + before.t()


def _masked_sums(rows: Tensor, all_others: bool) -> Tensor:
    batch, fields, _ = rows.shape
    return torch.bmm(_masks(fields, rows.dtype)[all_others].expand(batch, fields, fields), rows)


def _products(rows: Tensor) -> Tensor:
    """`[b, F or fewer, D]`: terms that add up to the sum over pairs."""
    batch, fields, dim = rows.shape
    if fields < 2:
        return torch.zeros_like(rows)
    if _is_small(rows):
        return _masked_sums(rows, all_others=False).mul_(rows)
    nodes = _fill_tree(rows.new_empty(2 * fields - 2, batch, dim), rows)
    return nodes[::2].mul_(nodes[1::2]).sum(0).unsqueeze(1)


def _sums_of_others(rows: Tensor) -> Tensor:
    """`[b, F, D]`, newly made: for each field, the sum of the others."""
    batch, fields, dim = rows.shape
    if fields < 2:
        return torch.zeros_like(rows)
    if _is_small(rows):
        return _masked_sums(rows, all_others=True)
    # Outside a node lie its sibling and whatever lies outside its parent.
    levels = _levels(fields)
    nodes, outside = rows.new_empty(2, 2 * fields - 2, batch, dim)
    leaves, *parents = outside.split_with_sizes([fields, *levels])
    left, right = _siblings(_fill_tree(nodes, rows), levels)
    of_left, of_right = _siblings(outside, levels)
    of_left[-1].copy_(right[-1])
    of_right[-1].copy_(left[-1])
    for level in reversed(range(len(levels))):
        torch.add(parents[level], right[level], out=of_left[level])
        torch.add(parents[level], left[level], out=of_right[level])
    return leaves.transpose(0, 1)


def forward(outputs: Sequence[Tensor], x: Source, linear: Lookup | None, options: FMOptions) -> None:
    for samples in pieces(x.shape[0], sample_size(x), x.device):
        products = _products(read(x, samples))
        result = (
            products.sum(1) if options.per_dim else with_first_order(products.sum((1, 2)), linear, samples)
        )
        part(outputs[0], samples).copy_(result)


def backward(
    grad: Tensor,
    outputs: Sequence[Tensor],
    gradients: Sequence[Any],
    x: Source,
    linear: Lookup | None,
    options: FMOptions,
) -> None:
    of_x, of_linear = gradients
    first_order_backward(grad, of_linear)
    if of_x is None:
        return
    batch, _, dim = x.shape
    grad = grad.unsqueeze(1) if options.per_dim else grad.view(batch, 1, 1).expand(batch, 1, dim)
    for samples in pieces(batch, sample_size(x), x.device):
        others = _sums_of_others(read(x, samples))
        scale = read(grad, samples).contiguous()  # so that the product runs along whole fields
        if isinstance(of_x, RowGradients):
            of_x.add(samples, others.mul_(scale), borrowed=True)
        else:
            torch.mul(others, scale, out=part(of_x, samples))
