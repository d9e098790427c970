"""The field-aware factorization machine, a piece of the batch at a time."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastfm.common.options import FFMOptions
from fastfm.common.pieces import pieces
from fastfm.fallback.linear import first_order_backward, with_first_order
from fastfm.fallback.pairs import pairs_of, pick, symmetric
from fastfm.gradients.tables import deliver
from fastfm.lookups.lookup import Embeddings, Lookup
from fastfm.lookups.reading import EVERY_SAMPLE, part, read, sample_size, spread


def _cells(x: Embeddings, samples: slice) -> Tensor:
    """`[b, F * F, D]`."""
    rows = read(x, samples)
    fields = rows.shape[1]
    dim = rows.shape[3] if rows.ndim == 4 else rows.shape[2] // max(fields, 1)
    return rows.reshape(rows.shape[0], fields * fields, dim)


def evaluate(
    x: Embeddings, linear: Embeddings | None, options: FFMOptions, samples: slice = EVERY_SAMPLE
) -> Tensor:
    cells, pairs = _cells(x, samples), pairs_of(x.shape[1], x.device)
    products = pick(cells, pairs.cells) * pick(cells, pairs.mirrored)
    if options.reduce == "all":
        return with_first_order(products.sum((1, 2)), linear, samples)
    return products.sum(2) if options.reduce == "pair" else products


def forward(outputs: Sequence[Tensor], x: Embeddings, linear: Lookup | None, options: FFMOptions) -> None:
    for samples in pieces(x.shape[0], sample_size(x), x.device):
        part(outputs[0], samples).copy_(evaluate(x, linear, options, samples))


def backward(
    grad: Tensor,
    outputs: Sequence[Tensor],
    gradients: Sequence[Any],
    x: Embeddings,
    linear: Lookup | None,
    options: FFMOptions,
) -> None:
    of_x, of_linear = gradients
    first_order_backward(grad, of_linear)
    if of_x is None:
        return
    batch, fields, *row = x.shape
    pairs = pairs_of(fields, x.device)
    for samples in pieces(batch, sample_size(x), x.device):
        scale = read(grad, samples)
        if options.reduce != "all":
            scale = symmetric(scale, pairs, fields).flatten(1, 2)
        partners = pick(_cells(x, samples), pairs.transposed)
        partners.mul_(spread(scale, partners))[:, :: fields + 1].zero_()
        deliver(of_x, samples, partners.view(partners.shape[0], fields, *row))
