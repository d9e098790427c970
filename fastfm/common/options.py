"""Each op's settings after checking, as both backends receive them."""

from typing import NamedTuple


class FMOptions(NamedTuple):
    per_dim: bool  # [B, D] as in bi_interaction, or summed to [B]


class PairwiseOptions(NamedTuple):
    lower: bool  # the order of tril_indices, or of triu_indices
    diagonal: bool


class FFMOptions(NamedTuple):
    reduce: str


class PoolOptions(NamedTuple):
    k: int
    by_position: bool


class ConvOptions(NamedTuple):
    k: int
    by_position: bool
    activation: str | None
    top: int  # rows of zeros above the column
    length: int  # of the convolved column; implies the rows of zeros below
    stride: int
    dilation: int
