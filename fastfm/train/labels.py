"""Labels, sample weights, and the rows held out for early stopping."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.exceptions import DataConversionWarning
from sklearn.model_selection import train_test_split

from fastfm.train.cells import as_numbers, canonical

_ENOUGH_HELD_OUT, _MOST_FOLDS = 1500, 8


def _as_column(name: str, given: Any, rows: int | None) -> pd.Series:
    if given is None:
        raise ValueError(f"{name} is required: {name} should be a 1d array, got None")
    if not isinstance(given, pd.Series):
        array = np.asarray(given, dtype=object if isinstance(given, (list, tuple)) else None)
        if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
            raise ValueError(f"{name} must be one value per row, got shape {list(array.shape)}")
        if array.ndim == 2 and name == "y":
            message = "A column-vector y was passed when a 1d array was expected; it is read as one"
            warnings.warn(message, DataConversionWarning, stacklevel=2)
        given = pd.Series(array.reshape(-1))
    if rows is not None and len(given) != rows:
        raise ValueError(f"X and {name} must have the same length, got {rows} and {len(given)}")
    return given


def _factorize(name: str, y: Any, rows: int | None) -> tuple[np.ndarray, list[Any]]:
    codes, found = pd.factorize(_as_column(name, y, rows), size_hint=16)
    if found.dtype.kind == "c":
        raise ValueError(f"{name}: Complex data not supported")
    labels = [label.item() if isinstance(label, np.generic) else label for label in found.tolist()]
    if not all(isinstance(label, (str, int, float)) for label in labels):
        raise TypeError(f"{name} must hold strings, numbers or booleans, got {labels[:5]}")
    # "None" or "NA" may well name a class; a blank or a NaN turned into text does not.
    blank = [code for code, label in enumerate(labels) if str(label).strip() in ("", "nan", "NaN", "<NA>")]
    missing = np.flatnonzero(np.isin(codes, [-1, *blank]))
    if len(missing):
        raise ValueError(f"{name} has {len(missing)} missing labels, the first at position {missing[0]}")
    return codes, labels


def find_classes(name: str, y: Any, rows: int | None = None) -> np.ndarray:
    """The two labels, in ascending order."""
    labels = list({canonical(label): label for label in _factorize(name, y, rows)[1]}.values())
    if len(labels) == 1:
        raise ValueError(
            f"{name} has only one class, {labels[0]!r}, and needs two; "
            "for a first chunk like that, pass `classes` to partial_fit"
        )
    if len(labels) != 2:
        raise ValueError(
            f"{name} must have two classes, got {len(labels)}, such as {labels[:5]}. "
            "Only binary classification is supported. For a continuous target, use FMRegressor"
        )
    return class_array(labels)


def class_array(labels: list[Any]) -> np.ndarray:
    mixed = isinstance(labels[0], str) != isinstance(labels[1], str)
    return np.array(sorted(labels, key=str if mixed else None), dtype=object if mixed else None)


def encode_labels(name: str, y: Any, rows: int, classes: np.ndarray) -> np.ndarray:
    """True where the label is `classes[1]`."""
    codes, labels = _factorize(name, y, rows)
    known = [canonical(label) for label in classes]
    unknown = [label for label in labels if canonical(label) not in known]
    if unknown:
        raise ValueError(f"{name} has labels {unknown[:5]}, but the classes are {classes.tolist()}")
    return np.array([canonical(label) == known[1] for label in labels], bool)[codes]


def _numbers(name: str, given: Any, rows: int) -> np.ndarray:
    column = _as_column(name, given, rows)
    try:
        return as_numbers(column)
    except (TypeError, ValueError) as error:
        cause = "Complex data not supported" if column.dtype.kind == "c" else error
        raise ValueError(f"{name}: {cause}") from error


def check_targets(name: str, given: Any, rows: int) -> np.ndarray:
    targets = _numbers(name, given, rows)
    bad = np.flatnonzero(~np.isfinite(targets))
    if len(bad):
        raise ValueError(f"{name} must be finite and not missing, got {targets[bad[0]]} at position {bad[0]}")
    return targets


def check_weights(name: str, given: Any, rows: int) -> np.ndarray | None:
    if given is None:
        return None
    weights = _numbers(name, given, rows)
    bad = np.flatnonzero(~np.isfinite(weights) | (weights < 0))
    if len(bad):
        raise ValueError(
            f"{name} must be finite and not negative, got {weights[bad[0]]} at position {bad[0]}"
        )
    if not weights.any():
        raise ValueError(f"{name} is zero for every row")
    return weights


class Labelled(NamedTuple):
    """Checked rows. Those of weight 0 are left out."""

    table: Any  # a DataFrame or a sparse matrix
    labels: np.ndarray  # bool, or a regressor's float64
    weights: np.ndarray | None

    @classmethod
    def of(
        cls, table: Any, y: Any, sample_weight: Any, classes: np.ndarray | None, prefix: str = ""
    ) -> "Labelled":
        name, rows = f"{prefix}y", table.shape[0]
        labels = check_targets(name, y, rows) if classes is None else encode_labels(name, y, rows, classes)
        weights = check_weights(f"{prefix}sample_weight", sample_weight, rows)
        if weights is None or weights.all():
            return cls(table, labels, weights)
        return cls(table[weights > 0], labels[weights > 0], weights[weights > 0])

    def weighted_by_class(self, class_weight: Any, classes: np.ndarray) -> "Labelled":
        factors = np.ones(2)
        if isinstance(class_weight, str) and class_weight == "balanced":
            factors = len(self.labels) / (2 * self.class_rows())
        elif not isinstance(class_weight, dict):
            raise ValueError(
                f'class_weight must be None, "balanced" or a dict by label, got {class_weight!r}'
            )
        elif class_weight:
            named = encode_labels("class_weight", list(class_weight), len(class_weight), classes)
            factors[named.astype(np.intp)] = _numbers("class_weight", list(class_weight.values()), len(named))
            if not (np.isfinite(factors) & (factors > 0)).all():
                raise ValueError(f"class_weight must hold finite numbers above 0, got {class_weight}")
        weights = factors[self.labels.astype(np.intp)]
        return self._replace(weights=weights if self.weights is None else weights * self.weights)

    def require_both_classes(self, name: str) -> None:
        if self.labels.dtype == bool and (self.labels.all() or not self.labels.any()):
            raise ValueError(f"{name} has only one class among its rows of weight above 0, and needs two")

    def rate(self) -> float:
        return float(np.average(self.labels, weights=self.weights))

    def class_rows(self) -> np.ndarray:
        """`[2]`: the rows of each class, shared out by weight."""
        return np.array([1 - self.rate(), self.rate()]) * len(self.labels)


def log_odds(class_rows: np.ndarray) -> float:
    """Of a click, smoothed so that a first chunk of one class gives a finite number."""
    return math.log((class_rows[1] + 0.5) / (class_rows[0] + 0.5))


def folds(labels: np.ndarray, fraction: float, rng: np.random.Generator) -> list[np.ndarray]:
    """As `hold_out`, but several sets that share no row where one would be too few rows to judge by."""
    left, found = np.arange(len(labels)), list[np.ndarray]()
    while len(found) < _MOST_FOLDS and len(labels) - len(left) < _ENOUGH_HELD_OUT:
        share = fraction * len(labels) / len(left)
        if share >= 1 or fewest(labels[left]) < 2:
            break
        held = hold_out(labels[left], share, rng)
        assert held is not None
        found.append(np.isin(np.arange(len(labels)), left[held]))
        left = left[~held]
    return found


def fewest(labels: np.ndarray) -> int:
    """The rows of the rarer class, or all rows of a numeric target."""
    return int(np.bincount(labels, minlength=2).min()) if labels.dtype == bool else len(labels)


def hold_out(labels: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray | None:
    """True for a random `fraction` of each class, and at least one row; None if a class has none to spare."""
    held, stratified = np.zeros(len(labels), bool), labels.dtype == bool
    state = np.random.RandomState(rng.bit_generator)  # `rng` as scikit-learn takes it
    # Class by class, since `stratify=` may round a rare class down to no row.
    for members in (
        (np.flatnonzero(labels), np.flatnonzero(~labels)) if stratified else (np.arange(len(labels)),)
    ):
        if len(members) == 1:
            warnings.warn(
                f"{'a class' if stratified else 'y'} has one row, so nothing can check the model, "
                "which will stay close to the base rate",
                stacklevel=4,
            )
            return None
        count = max(int(len(members) * fraction), 1)
        held[train_test_split(members, test_size=count, random_state=state)[1]] = True
    return held
