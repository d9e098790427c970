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
from fastfm.gather import Lookup, Source
from fastfm.options import FMOptions
from fastfm.pieces import pieces
from fastfm.rows import part, read, sample_size
from fastfm.scatter import RowGradients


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


def _tree(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The nodes, `[2F - 2, b, D]`, and the even and odd among them.

    The first F are the fields. Nodes 2p and 2p + 1 are siblings, and node F + p is their sum.
    """
    batch, fields, dim = rows.shape
    nodes = rows.new_empty(2 * fields - 2, batch, dim)
    left, right = nodes.view(fields - 1, 2, batch, dim).unbind(1)
    levels = _levels(fields)
    leaves, *sums = nodes.split_with_sizes([fields, *levels])
    leaves.copy_(rows.transpose(0, 1))
    for a, b, total in zip(
        *(side.split_with_sizes([*levels, 1]) for side in (left, right)), sums, strict=False
    ):
        torch.add(a, b, out=total)
    return nodes, left, right


def _sums_of_others(rows: Tensor) -> Tensor:
    """`[b, F, D]`: for each field, the sum of the others: of its sibling, its parent's sibling, and so on."""
    batch, fields, dim = rows.shape
    if fields < 2:
        return torch.zeros_like(rows)
    levels = _levels(fields)
    siblings = _tree(rows)[0].view(fields - 1, 2, batch * dim).flip(1)
    children = siblings.split_with_sizes([*levels, 1])
    leaves, *parents = siblings.view(2 * fields - 2, 1, batch * dim).split_with_sizes([fields, *levels])
    for level in reversed(range(len(levels))):
        children[level].add_(parents[level])
    return leaves.view(fields, batch, dim).transpose(0, 1)


def forward(outputs: Sequence[Tensor], x: Source, linear: Lookup | None, options: FMOptions) -> None:
    batch, fields, _ = x.shape
    for samples in pieces(batch, sample_size(x), x.device):
        rows = read(x, samples, by_field=True)
        if fields < 2:
            pairs = evaluate(rows, None, FMOptions(per_dim=True))
        else:
            _, left, right = _tree(rows)
            pairs = left.mul_(right).sum(0)
        result = pairs if options.per_dim else with_first_order(pairs.sum(1), linear, samples)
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
    grad = grad[:, None] if options.per_dim else grad[:, None, None].expand(batch, 1, dim)
    for samples in pieces(batch, sample_size(x), x.device):
        others = _sums_of_others(read(x, samples, by_field=True))
        scale = read(grad, samples).contiguous()  # so that the product runs along whole fields
        if isinstance(of_x, RowGradients):
            of_x.add(samples, others * scale)
        else:
            torch.mul(others, scale, out=part(of_x, samples))
