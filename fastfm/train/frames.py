"""Tables as users pass them, as columns by name."""

from collections import Counter
from collections.abc import Callable, Container, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import scipy.sparse
import torch

from fastfm.train.bags import holds_bags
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
        raise TypeError(f"{name} must hold raw values here, a column per field, not a sparse matrix")
    if hasattr(X, "to_pandas"):
        # Left to itself, Arrow turns integers beside a null into floats, which rounds long ids.
        from_arrow = type(X).__module__.startswith(("polars", "pyarrow"))
        X = X.to_pandas(integer_object_nulls=True) if from_arrow else X.to_pandas()
    if not hasattr(X, "ndim") and hasattr(X, "__array__"):
        X = np.asarray(X)
    if getattr(X, "ndim", 2) != 2 or not (hasattr(X, "ndim") or isinstance(X, (list, tuple, dict))):
        raise ValueError(
            f"{name} must be a DataFrame or a 2-D array, got {type(X).__name__} {getattr(X, 'shape', '')}. "
            "Reshape your data to a row per sample and a column per field"
        )
    # Left to infer a list's types, pandas would turn large integers beside a None into floats.
    frame = pd.DataFrame(X, dtype=None if hasattr(X, "ndim") else object)
    names = [column_name(column) for column in frame.columns]
    if features is not None and _is_unnamed(X):
        check_width(name, len(names), len(features), f"its {len(names)} unnamed columns go by position")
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


def check_width(name: str, found: int, fitted: int, hint: str) -> None:
    if found != fitted:
        raise ValueError(
            f"{name} has {found} features, but fastfm is expecting {fitted} features as input: {hint}"
        )


def not_empty(table: Any, name: str = "X") -> Any:
    """A frame or a matrix. The error is worded as scikit-learn's is."""
    if 0 in table.shape:
        lacking = "feature" if table.shape[0] else "sample"
        raise ValueError(
            f"{name} is empty: 0 {lacking}(s) (shape={table.shape}) while a minimum of 1 is required."
        )
    return table


def map_columns(
    work: Callable[[str, pd.Series], T], frame: pd.DataFrame, names: Iterable[str], bags: Container[str] = ()
) -> list[T]:
    """`work(name, column)` for each name, on torch's number of threads. Errors name the column.

    `bags` are the columns whose cells may hold several values.
    """

    def run(name: str, column: pd.Series) -> T:
        try:
            return work(name, column)
        except (TypeError, ValueError) as error:
            if column.dtype.kind == "c":
                raise ValueError(f"column {name!r}: Complex data not supported") from error
            if isinstance(error, TypeError) and name not in bags and holds_bags(column):
                raise TypeError(
                    f"column {name!r} has a cell of several values, such as a list, which only a column "
                    "that was trained with such cells can take"
                ) from error
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"column {name!r}: {error}") from error

    columns = {name: frame[name] for name in names}
    cost = sum(4 if isinstance(column.dtype, pd.StringDtype) else 1 for column in columns.values())
    if cost * len(frame) < _CELLS_FOR_THREADS or torch.get_num_threads() == 1:
        return list(map(run, columns, columns.values()))
    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
        return list(pool.map(run, columns, columns.values()))
