"""A message for frames whose values the model has never seen, as after a change of id format."""

import warnings

import numpy as np
import pandas as pd

from fastfm.train.cells import canonical
from fastfm.train.encoder import UNSEEN, Encoder
from fastfm.train.hashing import cell_keys

_MANY_ROWS = 100  # fewer may well be a request about new users and items


def check_known(encoder: Encoder, frame: pd.DataFrame, ids: np.ndarray, name: str) -> None:
    """Given the `[rows, fields]` `ids` of `frame`, refuse many rows of which no value is known.

    Warn of a few such rows, and of many in which only some columns are like that.
    """
    unseen, many = ids == UNSEEN, len(ids) >= _MANY_ROWS
    if not unseen.any():
        return
    strange, known = {}, False
    for (field, column), rows, new in zip(encoder.columns.items(), ids.T, unseen.T, strict=True):
        if (~new & (rows != column.find(cell_keys(field, np.arange(0))))).any():  # missing is no value
            known = True
            if not many:
                return
        elif values := [cell for cell in frame[field][new].unique()[:8] if canonical(cell) is not None]:
            strange[field] = str(values[0])
    message = (
        f"training saw none of {name}'s values in the columns {list(strange)}, so they have no effect; "
        "check that they are written as they were then"
    )
    if strange and many and not known:
        raise ValueError(f"{message}. They now have values such as {strange}")
    if strange:
        warnings.warn(message, stacklevel=4)  # without values, so that Python shows it once
