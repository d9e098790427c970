"""Tables as users pass them, as columns by name."""

from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import scipy.sparse
import torch

from fastfm.train.cells import BLANKS

T = TypeVar("T")
_CELLS_FOR_THREADS = 1 << 20  # a cell of text counts as four


def column_name(label: Any) -> str:
    return str(label).strip(BLANKS)


def as_frame(X: Any, name: str = "X", features: list[str] | None = None) -> pd.DataFrame:
    """`X` as a DataFrame whose column names are distinct strings, among them all the `features`.

    An array's columns are the `features` in order, or else "0", "1" and so on.
    """
    if scipy.sparse.issparse(X):
        raise TypeError(f"{name} must hold raw values, a column per field, not a sparse one-hot matrix")
    if hasattr(X, "to_pandas"):
        # Left to itself, Arrow turns integers beside a null into floats, which rounds long ids.
        from_arrow = type(X).__module__.startswith(("polars", "pyarrow"))
        X = X.to_pandas(integer_object_nulls=True) if from_arrow else X.to_pandas()
    if getattr(X, "ndim", 2) != 2 or not (hasattr(X, "ndim") or isinstance(X, (list, tuple, dict))):
        raise ValueError(
            f"{name} must be a DataFrame or a 2-D array, got {type(X).__name__} {getattr(X, 'shape', '')}"
        )
    # Left to infer a list's types, pandas would turn large integers beside a None into floats.
    frame = pd.DataFrame(X, dtype=None if hasattr(X, "ndim") else object)
    names = [column_name(column) for column in frame.columns]
    if features is not None and _is_unnamed(X):
        if len(names) != len(features):
            raise ValueError(
                f"{name} has {len(names)} unnamed columns, but the model was fitted on {len(features)}"
            )
        names = features
    repeated = [column for column, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(f"{name} has duplicated columns: {repeated}")
    frame.columns = pd.Index(names)
    absent = [feature for feature in features or () if feature not in frame.columns]
    if absent:
        raise ValueError(f"{name} is missing the columns {absent}, which the model was fitted on")
    return frame


def _is_unnamed(X: Any) -> bool:
    if isinstance(X, (list, tuple)):  # of rows, which may be mappings, named tuples or dataclasses
        return bool(X) and isinstance(X[0], (list, tuple, np.ndarray)) and not hasattr(X[0], "_fields")
    return not isinstance(X, (pd.DataFrame, dict))


def training_frame(X: Any, name: str = "X", features: list[str] | None = None) -> pd.DataFrame:
    frame = as_frame(X, name, features)
    if frame.empty:
        raise ValueError(f"{name} is empty: it has {len(frame)} rows and {frame.shape[1]} columns")
    return frame


def map_columns(work: Callable[[str, pd.Series], T], frame: pd.DataFrame, names: Iterable[str]) -> list[T]:
    """`work(name, column)` for each name, on torch's number of threads. Errors name the column."""

    def run(name: str, column: pd.Series) -> T:
        try:
            return work(name, column)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"column {name!r}: {error}") from error

    columns = {name: frame[name] for name in names}
    cost = sum(4 if isinstance(column.dtype, pd.StringDtype) else 1 for column in columns.values())
    if cost * len(frame) < _CELLS_FOR_THREADS or torch.get_num_threads() == 1:
        return list(map(run, columns, columns.values()))
    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
        return list(pool.map(run, columns, columns.values()))
