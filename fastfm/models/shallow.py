"""Models that are one fused op and a bias."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from fastfm.common.checks import as_int
from fastfm.nn import FactorizationMachine
from fastfm.ops.ffm import ffm
from fastfm.ops.pairwise import fwfm


class FM(FactorizationMachine):
    """The factorization machine: a bias, a weight per id, and the dot product of every pair of fields."""

    bias: nn.Parameter

    def __init__(self, field_sizes: Iterable[int] | None = None, dim: int = 16, **options: Any) -> None:
        super().__init__(field_sizes, dim, True, **options)


class FFM(FM):
    """The field-aware FM: each id has a vector of width `dim` for every field that it meets."""

    def __init__(self, field_sizes: Iterable[int] | None = None, dim: int = 4, **options: Any) -> None:
        sizes = None if field_sizes is None else tuple(field_sizes)
        fields = options.get("num_fields", 1) if sizes is None else len(sizes)
        super().__init__(sizes, as_int("num_fields", fields, 1) * as_int("dim", dim, 1), **options)

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        return ffm(self.embedding(ids, values), self.linear) + self.bias


class FwFM(FM):
    """The field-weighted FM: a learned weight for each pair of fields, starting at 1."""

    def __init__(self, field_sizes: Iterable[int] | None = None, dim: int = 16, **options: Any) -> None:
        super().__init__(field_sizes, dim, **options)
        self.pair_weight = nn.Parameter(self.bias.new_ones(math.comb(self.embedding.num_fields, 2)))

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        return fwfm(self.embedding(ids, values), self.pair_weight, self.linear) + self.bias
