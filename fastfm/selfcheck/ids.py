"""Generated ids, skewed as those of real click logs are."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastfm.common.checks import check_choice

_PRIME = 2_654_435_761  # above any field's size, so multiplying by it permutes a field's ids


class Skew(NamedTuple):
    exponent: float  # of the power law that each field follows
    hottest: float  # the share of the smallest field that one id takes first
    decay: float  # which shrinks by this factor from each field to the next larger


# Fitted to the share of distinct ids, the hottest id and the top 100 in 4,096 rows of the log.
CRITEO = Skew(1.074, 0.783, 0.922)


def random_ids(
    field_sizes: Sequence[int],
    batch: int,
    kind: str = "skewed",
    *,
    skew: Skew = CRITEO,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> Tensor:
    """`[B, F]` int64 ids that count from 0 in each field: "skewed" or "uniform"."""
    check_choice("kind", kind, ("skewed", "uniform"))
    sizes = torch.tensor(field_sizes, device=device)
    generator = torch.Generator(device).manual_seed(seed)
    draws, coins = torch.rand(2, batch, len(sizes), dtype=torch.float64, device=device, generator=generator)
    if kind == "uniform":
        return (draws * sizes).long()
    power = 1 - skew.exponent
    ranks = ((1 + draws * ((sizes.double() + 1) ** power - 1)) ** (1 / power)).long() - 1
    smaller_fields = sizes.argsort(stable=True).argsort()
    ranks *= coins >= skew.hottest * skew.decay**smaller_fields
    return ranks * _PRIME % sizes  # hot rows do not lie side by side


def field_offsets(field_sizes: Sequence[int], device: torch.device | str = "cpu") -> Tensor:
    """`[F]`: each field's first row in a table that holds the fields one after another."""
    sizes = torch.tensor(field_sizes, device=device)
    return sizes.cumsum(0) - sizes
