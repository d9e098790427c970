"""The field-aware factorization machine."""

import math

import torch

from fastfm.fallback.linear import first_order_backward, with_first_order
from fastfm.pieces import pieces
from fastfm.rows import EVERY_SAMPLE, read
from fastfm.scatter import deliver


def _rows(x, samples):
    rows = read(x, samples)
    fields = rows.shape[1]
    rows = rows if rows.ndim == 4 else rows.unflatten(2, (fields, rows.shape[2] // max(fields, 1)))
    return rows, *torch.triu_indices(fields, fields, 1, device=rows.device)


def evaluate(x, linear, options, samples=EVERY_SAMPLE):
    rows, i, j = _rows(x, samples)
    products = rows[:, i, j] * rows[:, j, i]
    if options.reduce == "all":
        return with_first_order(products.sum((1, 2)), linear, samples)
    return products.sum(2) if options.reduce == "pair" else products


def forward(outputs, x, linear, options):
    for samples in pieces(x.shape[0], math.prod(x.shape[1:]), x.device):
        outputs[0][samples] = evaluate(x, linear, options, samples)


def backward(grad, outputs, gradients, x, linear, options):
    first_order_backward(grad, gradients[1])
    grad = grad[(..., *(None,) * (3 - grad.ndim))]
    for samples in pieces(x.shape[0], math.prod(x.shape[1:]), x.device):
        rows, i, j = _rows(x, samples)
        of_rows = rows.new_zeros(rows.shape)
        of_rows[:, i, j] = rows[:, j, i] * grad[samples]
        of_rows[:, j, i] = rows[:, i, j] * grad[samples]
        deliver(gradients[0], samples, of_rows.view(len(rows), *x.shape[1:]))
