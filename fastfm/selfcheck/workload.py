"""The shape of a click model's input, and generated data of that shape."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastfm.selfcheck.ids import field_offsets, random_ids

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def sizes(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split()))


# BARS Criteo_x4
CRITEO_FIELDS = sizes(
    "1446 39530 5131 156656 3176 28 11043 148913 12 4560 2003 554 5 154564 18 17 53031 82 40955 157339 "
    "117822 306 18 11882 630 5 44 6 27 37 72 99 122 41 220 112 80 69 92"
)


@dataclass(frozen=True)
class Workload:
    name: str
    vocabulary: tuple[int, ...]  # the ids in each field
    dim: int
    batch: int
    ffm_dim: int = 4
    sparse: bool = False  # table gradients
    first: bool = False  # dense features join `pairwise_dot` as one more field
    dtype: torch.dtype = torch.float32
    device: torch.device = DEVICE

    @property
    def fields(self) -> int:
        return len(self.vocabulary)

    @property
    def rows(self) -> int:
        return sum(self.vocabulary)

    def offsets(self) -> Tensor:
        """`[F]`: add to `ids()` for table rows."""
        return field_offsets(self.vocabulary, self.device)

    def ids(self, seed: int = 0) -> Tensor:
        """One batch, `[B, F]`, made on the device."""
        return random_ids(self.vocabulary, self.batch, device=self.device, seed=seed)

    def normal(self, *shape: int, std: float = 0.1) -> Tensor:
        """A leaf that requires a gradient, filled in place on the device."""
        return torch.empty(shape, dtype=self.dtype, device=self.device).normal_(std=std).requires_grad_()
