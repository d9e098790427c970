"""The factorization machine's sum over pairs."""

import torch

from fastfm.fallback.linear import first_order_backward, with_first_order
from fastfm.rows import EVERY_SAMPLE, read
from fastfm.scatter import deliver


def evaluate(x, linear, options):
    x = read(x)
    pairs = (x[:, :-1].cumsum(1) * x[:, 1:]).sum(1)
    return pairs if options.per_dim else with_first_order(pairs.sum(1), linear)


def forward(outputs, x, linear, options):
    outputs[0].copy_(evaluate(x, linear, options))


def backward(grad, outputs, gradients, x, linear, options):
    first_order_backward(grad, gradients[1])
    rows = read(x)
    others = torch.zeros_like(rows)
    others[:, 1:] = rows[:, :-1].cumsum(1)
    others[:, :-1] += rows[:, 1:].flip(1).cumsum(1).flip(1)
    deliver(gradients[0], EVERY_SAMPLE, others * (grad[:, None] if options.per_dim else grad[:, None, None]))
