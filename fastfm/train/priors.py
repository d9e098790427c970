"""What small data cannot teach: that weights are small, and that neighbouring numbers are alike.

A table row is a term of its own plus, for a quantity, terms that it shares with its neighbours. Every term is
drawn towards zero, so a column with little evidence ends as a line or a gentle curve.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fastfm.train.cells import read_numbers
from fastfm.train.encoder import Column
from fastfm.train.inputs import Inputs

VALUE, BIN, LINE, BEND = range(4)  # the kinds of term
_KNOTS = 8  # of a column's curve, evenly spread over its quantiles
_FEWEST_ROWS = 10  # a rarer term is held back as if it had these


class Penalties(NamedTuple):
    """Each multiplies half the squares of some terms, beside the summed loss."""

    values: float = 4.0  # first-order weights of categories
    lines: float = 4.0
    curves: float = 64.0
    pairs: float | None = None  # embeddings, in units of the pull of noise; None leaves them as they start

    def of_weights(self, kinds: Tensor) -> Tensor:
        return torch.tensor([self.values, 4 * self.curves, self.lines, self.curves]).to(kinds.device)[kinds]

    def of_embeddings(self, kinds: Tensor, counts: Tensor, noise: float) -> Tensor:
        """Noise pulls on a term by the root of its count, so one setting suits rare and frequent values."""
        assert self.pairs is not None
        by_kind = torch.tensor([1.0, 4.0, 1.0, 2.0]).to(kinds.device)[kinds]
        return self.pairs * by_kind * (noise * (counts + _FEWEST_ROWS)).sqrt()


class Terms(NamedTuple):
    """The table rows' own terms come first. Row `rows[i]` also has `shares[i]` of the term `shared[i]`."""

    kinds: Tensor
    size: int  # of the table
    rows: Tensor
    shared: Tensor
    shares: Tensor

    @classmethod
    def of(cls, columns: dict[str, Column], frame: pd.DataFrame, size: int, device: torch.device) -> "Terms":
        kinds, entries = np.full(size, VALUE), [(np.empty(0, int), np.empty(0, int), np.empty(0))]
        for name, column in columns.items():
            if column.kind not in ("binned", "ranked"):
                continue
            codes, keys = column.keyed(name, frame[name])
            numbers = read_numbers(frame[name])[0]
            finite = np.isfinite(numbers)
            rows, inverse = np.unique(column.find(keys)[codes][finite], return_inverse=True)
            if len(rows) < 2:
                continue
            if column.kind == "binned":
                kinds[rows] = BIN
            shapes = _shapes(numbers[finite], inverse)
            at, term = shapes.nonzero()
            entries.append((rows[at], len(kinds) + term, shapes[at, term]))
            kinds = np.append(kinds, [LINE] + [BEND] * _KNOTS)
        rows_, shared, shares = (
            torch.from_numpy(np.concatenate(each)) for each in zip(*entries, strict=True)
        )
        return cls(
            torch.from_numpy(kinds).to(device),
            size,
            rows_.to(device),
            shared.to(device),
            shares.float().to(device),
        )

    def table(self, terms: Tensor) -> Tensor:
        """`[terms, width]` to `[size, width]`."""
        if not len(self.rows):
            return terms
        return terms[: self.size].index_add(
            0, self.rows, terms.index_select(0, self.shared) * self.shares[:, None]
        )

    def counts(self, inputs: Inputs) -> Tensor:
        """For each term, its squared shares summed over `inputs`."""
        squares = None if inputs.values is None else inputs.values.flatten().square()
        counts = torch.bincount(inputs.ids.flatten(), squares, len(self.kinds)).float()
        return counts.index_add(0, self.shared, counts[self.rows] * self.shares.square())


def _shapes(numbers: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """`[groups, 1 + knots]`: each group's standardised mean, then its nearness to each knot."""
    sizes = np.bincount(groups)
    numbers = numbers / np.abs(numbers).max()  # so that squares cannot overflow
    means, ranks = (
        np.bincount(groups, each) / sizes for each in (numbers, pd.Series(numbers).rank(pct=True))
    )
    line = (means - numbers.mean()) / (numbers.std() or 1)
    nearness = 1 - np.abs(ranks[:, None] * (_KNOTS - 1) - np.arange(_KNOTS))
    return np.column_stack([line, nearness.clip(0)])
