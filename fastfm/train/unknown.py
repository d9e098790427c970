"""A message for frames whose values the model has never seen, as after a change of id format."""

import warnings

import numpy as np
import pandas as pd

from fastfm.train.bags import Bags
from fastfm.train.cells import canonical
from fastfm.train.encoder import UNSEEN, Encoder
from fastfm.train.hashing import cell_keys
from fastfm.train.inputs import Encoded

_MANY_ROWS = 100  # fewer may well be a request about new users and items


def check_known(encoder: Encoder, frame: pd.DataFrame, encoded: Encoded, name: str) -> None:
    """Given `frame` and its `encoded` form, refuse many rows of which no value is known.

    Warn of a few such rows, and of many in which only some columns are like that.
    """
    ids, many = encoded if isinstance(encoded, np.ndarray) else encoded.ids.numpy(), len(frame) >= _MANY_ROWS
    if not (ids == UNSEEN).any():
        return
    by_field = ids.T if isinstance(encoded, np.ndarray) else np.split(ids, encoded.field_starts()[1:])
    strange, known = {}, False
    for (field, column), rows in zip(encoder.columns.items(), by_field, strict=True):
        new = rows == UNSEEN
        if (~new & (rows != column.find(cell_keys(field, np.arange(0))))).any():  # missing is no value
            known = True
            if not many:
                return
            continue
        cells = Bags.of(frame[field]).values if column.kind == "bag" else frame[field]
        if values := [cell for cell in cells[new].unique()[:8] if canonical(cell) is not None]:
            strange[field] = str(values[0])
    message = (
        f"training saw none of {name}'s values in the columns {list(strange)}, so they have no effect; "
        "check that they are written as they were then"
    )
    if strange and many and not known:
        raise ValueError(f"{message}. They now have values such as {strange}")
    if strange:
        warnings.warn(message, stacklevel=6)  # without values, so that Python shows it once
