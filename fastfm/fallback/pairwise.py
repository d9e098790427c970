"""The dot product of every pair of fields, listed or weighted and summed.

Listed, they are part of each sample's Gram matrix. Weighted, no dot product is formed: one matrix product
mixes the fields of a whole piece of the batch.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfm.common.options import PairwiseOptions
from fastfm.common.pieces import pieces
from fastfm.fallback.linear import first_order_backward, with_first_order
from fastfm.fallback.pairs import pairs_of, pick, symmetric
from fastfm.gradients.tables import deliver
from fastfm.lookups.lookup import Embeddings, Lookup
from fastfm.lookups.reading import EVERY_SAMPLE, part, read, sample_size


def _rows(x: Embeddings, first: Tensor | None, samples: slice) -> Tensor:
    rows = read(x, samples)
    return rows if first is None else torch.cat([read(first, samples)[:, None], rows], 1)


def _by_field(x: Embeddings, samples: slice) -> Tensor:
    """`[F, b, D]`, contiguous."""
    return read(x, samples, by_field=True).transpose(0, 1).contiguous()


def _pieces(x: Embeddings, listed: bool) -> Iterator[slice]:
    batch, fields, _ = x.shape
    return pieces(batch, max(sample_size(x), listed * fields**2 // 2), x.device)


def _dots(rows: Tensor, options: PairwiseOptions) -> Tensor:
    cells = pairs_of(rows.shape[1], rows.device, *options).cells
    return pick(torch.bmm(rows, rows.transpose(1, 2)).flatten(1), cells)


def evaluate(
    x: Tensor,
    first: Tensor | None,
    pair_weight: Tensor | None,
    linear: Tensor | None,
    options: PairwiseOptions,
) -> Tensor:
    dots = _dots(_rows(x, first, EVERY_SAMPLE), options)
    return dots if pair_weight is None else with_first_order(dots @ read(pair_weight), linear)


def _mixing(pair_weight: Tensor, fields: int) -> Tensor:
    """`[F, F]`, symmetric, with a zero diagonal."""
    return symmetric(read(pair_weight)[None], pairs_of(fields, pair_weight.device), fields)[0]


def forward(
    outputs: Sequence[Tensor],
    x: Embeddings,
    first: Tensor | None,
    pair_weight: Tensor | None,
    linear: Lookup | None,
    options: PairwiseOptions,
) -> None:
    mixing = None if pair_weight is None else _mixing(pair_weight, x.shape[1]).triu_()
    for samples in _pieces(x, mixing is None):
        if mixing is None:
            result = _dots(_rows(x, first, samples), options)
        else:
            rows = _by_field(x, samples)
            products = (mixing @ rows.flatten(1)).view_as(rows).mul_(rows)
            result = with_first_order(products.sum(0).sum(1), linear, samples)
        part(outputs[0], samples).copy_(result)


def backward(
    grad: Tensor,
    outputs: Sequence[Tensor],
    gradients: Sequence[Any],
    x: Embeddings,
    first: Tensor | None,
    pair_weight: Tensor | None,
    linear: Lookup | None,
    options: PairwiseOptions,
) -> None:
    of_x, of_first, of_weight, of_linear = gradients
    first_order_backward(grad, of_linear)
    if pair_weight is not None:
        _weighted_backward(grad, of_x, of_weight, x, pair_weight)
        return
    fields = x.shape[1] + (first is not None)
    pairs = pairs_of(fields, x.device, *options)
    for samples in _pieces(x, True):
        square = symmetric(read(grad, samples), pairs, fields, options.diagonal)
        of_rows = torch.bmm(square, _rows(x, first, samples))
        if first is not None:
            deliver(of_first, samples, of_rows[:, 0])
            of_rows = of_rows[:, 1:]
        deliver(of_x, samples, of_rows)


def _weighted_backward(
    grad: Tensor, of_x: Any, of_weight: Tensor | None, x: Embeddings, pair_weight: Tensor
) -> None:
    if of_x is None and of_weight is None:
        return
    batch, fields, dim = x.shape
    mixing = _mixing(pair_weight, fields)
    gram = torch.zeros_like(mixing)
    grad = grad[:, None].expand(batch, dim)
    for samples in _pieces(x, False):
        rows = _by_field(x, samples)
        scaled = (rows * read(grad, samples).contiguous()).flatten(1)
        if of_weight is not None:
            gram.addmm_(scaled, rows.flatten(1).t())
        if of_x is not None:
            deliver(of_x, samples, (mixing @ scaled).view_as(rows).transpose(0, 1))
    if of_weight is not None:
        of_weight.copy_(gram.flatten().index_select(0, pairs_of(fields, x.device).cells))
