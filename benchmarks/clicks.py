"""A generated click log, as a raw DataFrame."""

import functools
import io

import numpy as np
import pandas as pd

from benchmarks.workloads import CRITEO_FIELDS
from fastfm.selfcheck.ids import random_ids


@functools.cache
def click_log(rows):
    """26 columns of hexadecimal text and 13 of integers, typed by `read_csv`, and labels."""
    ids = random_ids(CRITEO_FIELDS, rows).numpy()
    columns = {}
    for field in range(ids.shape[1]):
        spell = (lambda n: f"{(n + 1) * 2_654_435_761 % 2**32:08x}") if field < 26 else str
        values, codes = np.unique(ids[:, field], return_inverse=True)
        columns[f"c{field}"] = np.array([spell(n) for n in values.tolist()], object)[codes]
    text = "\n".join(map(",".join, [columns, *zip(*columns.values(), strict=True)]))
    frame = pd.read_csv(io.StringIO(text), dtype=dict.fromkeys(list(columns)[:26], str))
    chance = 0.1 + 0.3 * (ids[:, 30] % 2)
    return frame, ids, (np.random.default_rng(0).random(rows) < chance).astype(np.float32)
