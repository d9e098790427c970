"""Sparse gradients to test with, and torch's optimizers to hold them against."""

import functools

import torch

from fastfm import optim

ROWS = 50
RULES = {
    "sgd": (optim.SGD, torch.optim.SGD),
    "adagrad": (optim.Adagrad, torch.optim.Adagrad),
    "adam": (optim.Adam, torch.optim.SparseAdam),
}
OURS = {name: pair[0] for name, pair in RULES.items()} | {
    "rowwise": functools.partial(optim.Adagrad, rowwise=True),
    "ftrl": functools.partial(optim.FTRL, beta=1e-3, l1=1e-3),
}


def new_table(device, shape=(ROWS, 8), dtype=torch.float32):
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def twin(table):
    return table.detach().clone().requires_grad_()


def coo(table, rows, values):
    rows = torch.as_tensor(rows, dtype=torch.int64, device=table.device)
    return torch.sparse_coo_tensor(rows[None], values.to(table), table.shape, check_invariants=False)


def random_gradient(table, count=150):
    """Uncoalesced, over part of the table, with half of its entries on one row."""
    rows = torch.randint(len(table) // 2 + 1, (count,)) + torch.randint(len(table) // 2, ())
    rows[torch.rand(count) < 0.5] = len(table) - 1
    return coo(table, rows, torch.randn(count, *table.shape[1:]))


def run(optimizer, table, gradients):
    for gradient in gradients:
        table.grad = gradient.clone()
        optimizer.step()
    return table.detach()
