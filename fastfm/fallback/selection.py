"""Exact top-k."""

import math

import torch


def select(x, k, by_position, dim):
    if torch.compiler.is_exporting():
        positions = x.topk(k, dim).indices
    else:
        keys = torch.where(x.isnan(), math.nan, x + 0.0) if x.is_floating_point() else x
        positions = keys.sort(dim=dim, descending=True, stable=True).indices.narrow(dim, 0, k)
    return positions.topk(k, dim, largest=False).values if by_position else positions
