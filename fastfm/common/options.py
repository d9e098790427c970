"""Each op's settings after checking, as every backend receives them."""

import math
from typing import NamedTuple

from fastfm.common.noise import NOISE_BITS


class FMOptions(NamedTuple):
    per_dim: bool  # [B, D] as in bi_interaction, or summed to [B]


class PairwiseOptions(NamedTuple):
    lower: bool  # the order of tril_indices, or of triu_indices
    diagonal: bool


class FFMOptions(NamedTuple):
    reduce: str


class HOFMOptions(NamedTuple):
    degree: int  # at most F + 1


class BilinearOptions(NamedTuple):
    per: str
    reduce: str


class AFMOptions(NamedTuple):
    threshold: int  # a pair is dropped where its noise is below this

    @property
    def scale(self) -> float:
        """Of the pairs that are kept."""
        return 2**NOISE_BITS / max(2**NOISE_BITS - self.threshold, 1)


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


class StepSettings(NamedTuple):
    """An optimizer's numbers for a sparse step. Those that its rule lacks are 0."""

    lr: float
    sign: float  # of the gradient: -1 to maximize
    coupled_decay: float
    decoupled_decay: float
    eps: float  # FTRL's beta
    lr_decay: float
    beta1: float
    beta2: float
    l1: float
    l2: float

    def rate(self, step: float) -> float:
        """The learning rate with Adam's corrections and Adagrad's decay, at a step counted from 1."""
        correction = math.sqrt(1 - self.beta2**step) / (1 - self.beta1**step)
        return self.lr * correction / (1 + (step - 1) * self.lr_decay)
