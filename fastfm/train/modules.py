"""The torch modules that the estimators need beyond `fastfm.models`."""

from torch import Tensor, nn

from fastfm import models
from fastfm.lookups.ids import locate, pool


class SparseFM(models.FM):
    """libFM's model: a sample is one jagged bag, in which every id meets every other."""

    def forward(self, ids: Tensor, values: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        if values is None or offsets is None:
            raise ValueError("a model of sparse rows takes the ids, values and offsets that `encode` returns")
        x = self.embedding(ids, values, offsets)
        samples = locate(x).bags
        assert samples is not None
        rows = self.embedding(ids[:, None], values[:, None]).dense()[:, 0]  # [n, D]
        others = pool(x, samples, rows)[:, 0].index_select(0, samples) - rows
        terms = (rows * others).sum(1) / 2 + self.linear(ids)[:, 0] * values
        return pool(x, samples, terms)[:, 0] + self.bias


class InUnits(nn.Module):
    """A `model` of a standardised target, as one of the target itself."""

    def __init__(self, model: nn.Module, mean: float, unit: float) -> None:
        super().__init__()
        self.model, self.mean, self.unit = model, mean, unit

    def forward(self, ids: Tensor, values: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        return self.model(ids, values, offsets) * self.unit + self.mean
