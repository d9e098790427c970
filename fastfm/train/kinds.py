"""Which kind of encoding a column gets, going by its numbers and their labels.

binned  every number reads the row of its quantile
ranked  frequent numbers and all text have their own rows; other numbers read their quantile's
whole   every value has its own row, and all so far are whole numbers
text    every value has its own row
bag     as text, and a cell reads the mean of its values' rows
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.stats

from fastfm.train import spellings
from fastfm.train.cells import as_numbers, canonical, distinct, read_numbers

FREQUENT = 32  # rows that a value needs to be learned well without help from its neighbours
_FEW_VALUES = 16  # so few make good categories, whatever they look like
_PROBE_ROWS, _PROBE_VALUES = 4096, 128
_GROUPS = 8  # quantiles whose click rates are compared


class Sample(NamedTuple):
    """A column's cells that are not missing."""

    numbers: np.ndarray  # float64, with NaN for text
    labels: np.ndarray  # bool

    @classmethod
    def of(cls, column: pd.Series, labels: np.ndarray, numeric: bool) -> "Sample":
        """Text is an error if the column is declared `numeric`, or spells quantities or times."""
        if not numeric and column.dtype.kind not in "iufb":
            probe = column.iloc[:: len(column) // _PROBE_ROWS + 1].dropna()
            if _is_mostly_text(probe, column):  # which saves a pass over the column
                return cls(np.full(len(probe), np.nan), np.zeros(len(probe), bool))
        numbers, text = (as_numbers(column), False) if numeric else read_numbers(column)
        present = text | ~np.isnan(numbers)
        return cls(numbers[present], labels[present])

    def joined(self, other: "Sample") -> "Sample":
        return Sample(np.append(self.numbers, other.numbers), np.append(self.labels, other.labels))

    def in_order(self) -> "Sample":
        """So that the samples of several columns, side by side, do not give the training rows back."""
        order = np.lexsort((self.labels, self.numbers))
        return Sample(self.numbers[order], self.labels[order])

    def has_text(self) -> bool:
        return bool(np.isnan(self.numbers).any())

    def fractions(self) -> np.ndarray:
        return self.numbers[np.floor(self.numbers) < self.numbers]

    def rare(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The numbers that are not frequent, ascending, with the rows and the clicks of each."""
        codes, values = pd.factorize(self.numbers, size_hint=1024)
        rows, clicks = (np.bincount(codes + 1, each, len(values) + 1)[1:] for each in (None, self.labels))
        rare = np.flatnonzero(rows < FREQUENT)
        rare = rare[values[rare].argsort()]
        return values[rare], rows[rare], clicks[rare]


def _is_mostly_text(probe: pd.Series, column: pd.Series) -> bool:
    """Whether most distinct values are text. Quantities and times that seldom repeat are refused."""
    values = dict.fromkeys(map(canonical, distinct(probe)[1][:_PROBE_VALUES]))
    values.pop(None, None)
    texts = [value for value in values if isinstance(value, str)]
    for find, cause, advice in (
        (spellings.times, "is a date or a time", spellings.TIME_ADVICE),
        (spellings.quantities, "is not a number, though it looks like a quantity", spellings.QUANTITY_ADVICE),
    ):
        found = find(texts) if len(texts) > _FEW_VALUES else []
        if len(found) > max(len(texts) / 2, _FEW_VALUES):
            rows = column.value_counts()
            if rows[rows < FREQUENT].sum() > 0.05 * rows.sum():
                row = probe.index[np.argmax([canonical(cell) == found[0] for cell in probe])]
                raise ValueError(f"{found[0]!r} (row {row}) {cause}; {advice}")
    return len(texts) > len(values) / 2


def choose_kind(sample: Sample, known: str | None, complete: bool) -> str:
    """The kind for a column that was `known` so far. `complete` says that the sample is all the data."""
    fractions, text = sample.fractions(), sample.has_text()
    if len(fractions) and not text:
        return "binned"
    if len(pd.unique(fractions)) > _FEW_VALUES or _is_quantity(sample, known == "ranked", complete):
        return "ranked"
    return "text" if text else "whole"


def check_bags(values: pd.Series) -> None:
    """Vectors of measurements would pass for bags of categories that never repeat."""
    fractions = [value for value in map(canonical, values.iloc[:_PROBE_ROWS]) if isinstance(value, float)]
    if len(set(fractions)) > _FEW_VALUES:
        raise ValueError(
            f"its cells hold fractions such as {fractions[0]}, but the values in a bag are categories; "
            "give each number a column of its own, or name the column in `categorical`"
        )


def _is_quantity(sample: Sample, presumed: bool, complete: bool) -> bool:
    """Whether a rare whole number's size says more about its label than the other rows of that number do.

    Spelling cannot tell an income from a user id, and pooling rare ids would lose what each one says.
    """
    values, rows, clicks = sample.rare()
    if len(rows) <= _FEW_VALUES:
        return presumed
    group = np.arange(len(rows)) * _GROUPS // len(rows)
    rate = (np.bincount(group, clicks) / np.bincount(group, rows))[group]
    by_size = np.average((rate - clicks.sum() / rows.sum()) ** 2, weights=rows)

    # Summed over the pairs of rows that share a number: the product of their misses, and its variance by
    # chance. The 1 keeps a single pair of rare clicks from counting as proof.
    misses, pairs = clicks - rows * rate, rows * (rows - 1) / 2
    agreement = (misses**2 - clicks * (1 - rate) ** 2 - (rows - clicks) * rate**2).sum() / 2
    variance = pairs @ (rate * (1 - rate)) ** 2 + 1
    if agreement > max(3 * np.sqrt(variance), pairs.sum() * by_size / 4):
        return False

    # Where values hardly repeat, rows of their own would seldom be read again. A chunk cannot show that.
    if presumed or (complete and (rows == 1).sum() > 0.75 * rows.sum() and _is_uneven(values)):
        return True
    rates = clicks / rows  # one per number, as the rows of one id are not independent
    groups = np.split(rates, np.flatnonzero(np.diff(group)) + 1)
    return bool(np.ptp(rates) > 0 and scipy.stats.kruskal(*groups).pvalue < 1e-3)


def _is_uneven(values: np.ndarray) -> bool:
    """Whether ascending `values` crowd in part of their range, as counted and hashed ids do not."""
    values = values[np.isfinite(values)]
    values = values[len(values) // 100 : len(values) - len(values) // 100]
    test = scipy.stats.ks_1samp(values, scipy.stats.uniform(values[0], np.ptp(values)).cdf, method="asymp")
    return bool(test.statistic > 0.1 and test.pvalue < 1e-3)
