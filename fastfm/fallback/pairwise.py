"""The dot product of every pair of fields."""

import torch

from fastfm.fallback.linear import first_order_backward, with_first_order
from fastfm.rows import EVERY_SAMPLE, read
from fastfm.scatter import deliver


def _rows(x, first):
    return read(x) if first is None else torch.cat([read(first)[:, None], read(x)], 1)


def _pairs(rows, options):
    indices, offset = (torch.tril_indices, -1) if options.lower else (torch.triu_indices, 1)
    return indices(rows.shape[1], rows.shape[1], 0 if options.diagonal else offset, device=rows.device)


def evaluate(x, first, pair_weight, linear, options):
    rows = _rows(x, first)
    i, j = _pairs(rows, options)
    dots = (rows @ rows.mT)[:, i, j]
    return dots if pair_weight is None else with_first_order(dots @ read(pair_weight), linear)


def forward(outputs, *operands):
    outputs[0].copy_(evaluate(*operands))


def backward(grad, outputs, gradients, x, first, pair_weight, linear, options):
    first_order_backward(grad, gradients[3])
    rows, grad = _rows(x, first), read(grad)
    i, j = _pairs(rows, options)
    if gradients[2] is not None:
        gradients[2].copy_(grad @ (rows @ rows.mT)[:, i, j])
    square = rows.new_zeros(len(rows), rows.shape[1], rows.shape[1])
    square[:, i, j] = grad if pair_weight is None else grad[:, None] * pair_weight
    of_rows = (square + square.mT) @ rows
    deliver(gradients[1], EVERY_SAMPLE, of_rows[:, :1].sum(1))
    deliver(gradients[0], EVERY_SAMPLE, of_rows[:, first is not None :])
