"""Summing the entries that name one table row, by sorting them into runs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_STRETCH = 256  # entries summed in one go; a hot row's rounding error would otherwise grow with its count


class Runs(NamedTuple):
    rows: Tensor  # [m]: distinct and ascending
    order: Tensor  # [n]: the entries, by row and then by position
    stretches: Tensor  # where in `order` each run begins, and every `_STRETCH`th entry
    firsts: Tensor  # [m]: each run's first stretch

    def sum(self, values: Tensor, weights: Tensor | None = None) -> Tensor:
        """`[m, width]`: each run's sum of `values[order]`, times `weights`, which are in that order."""
        sums = _sum_bags(values.contiguous(), self.order, self.stretches, weights)
        if len(sums) == len(self.rows):
            return sums
        return _sum_bags(sums, torch.arange(len(sums), device=sums.device), self.firsts)


def runs_of(rows: Tensor, live: Tensor | None = None) -> Runs:
    """Group `[n]` rows, leaving out those that are not `live`."""
    ordered, order = _sorted(rows, live)
    begins = torch.ones_like(order, dtype=torch.bool)
    torch.ne(ordered[1:], ordered[:-1], out=begins[1:])
    cuts = begins.clone()
    cuts[::_STRETCH] = True
    stretches = _where(cuts)
    firsts = _where(begins.index_select(0, stretches))
    return Runs(ordered.index_select(0, stretches.index_select(0, firsts)), order, stretches, firsts)


def _sum_bags(values: Tensor, order: Tensor, starts: Tensor, weights: Tensor | None = None) -> Tensor:
    return functional.embedding_bag(order, values, starts, mode="sum", per_sample_weights=weights)


def _where(flags: Tensor) -> Tensor:
    return torch.from_numpy(np.flatnonzero(flags.numpy())) if flags.is_cpu else flags.nonzero()[:, 0]


def _sorted(rows: Tensor, live: Tensor | None) -> tuple[Tensor, Tensor]:
    """The live rows in ascending order, and where each stood."""
    shift = len(rows).bit_length()
    positions = torch.arange(len(rows), device=rows.device) if live is None else _where(live)
    rows = rows if live is None else rows.index_select(0, positions)
    if not (rows.is_cpu and len(rows)) or max(abs(int(each)) for each in rows.aminmax()) >> (62 - shift):
        ordered, order = rows.sort(stable=True)
        return ordered, positions[order]
    # numpy's vectorised sort of (row, position) packed in one integer is faster than torch's.
    keys = positions.add_(rows, alpha=1 << shift)
    keys.numpy().sort()
    return keys >> shift, keys.bitwise_and_((1 << shift) - 1)
