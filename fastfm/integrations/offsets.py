"""Layers with one table for all fields and a numpy array of each field's first row: torchfm's, RecBole's."""

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastfm.common.torch_internals import children_of, weight_of
from fastfm.integrations.rules import replaces
from fastfm.integrations.shared import table_obstacle
from fastfm.lookups.arguments import lookup
from fastfm.lookups.lookup import Lookup


def keep_offsets(layer: Any, name: str = "offsets") -> None:
    layer._fastfm_offsets = tuple(getattr(layer, name).tolist())  # torch.compile cannot read a numpy array


def gather_rule(owner: str, table: str) -> Callable:
    """Register the rule of a layer whose table has that name."""

    def obstacle(layer: Any) -> str | None:
        reason = table_obstacle(children_of(layer)[table])
        return reason and f"table {table} {reason}"

    return replaces(owner, "lookup", obstacle=obstacle, prepare=keep_offsets)


def field_sizes(layer: Any, table: nn.Module, name: str = "offsets") -> tuple[int, ...] | None:
    """None unless the offsets divide the table into fields."""
    rows = weight_of(table).shape[0]
    if torch.compiler.is_compiling():
        return _sizes(layer._fastfm_offsets, rows)
    offsets = getattr(layer, name)
    return _stored_sizes(offsets.tobytes(), offsets.dtype, rows)


def _sizes(offsets: Sequence[int], rows: int) -> tuple[int, ...] | None:
    sizes = tuple(end - start for start, end in pairwise([*offsets, rows]))
    return sizes if offsets[0] == 0 and min(sizes) > 0 else None


@functools.lru_cache(maxsize=256)
def _stored_sizes(offsets: bytes, dtype: np.dtype, rows: int) -> tuple[int, ...] | None:
    """Keyed by the array's content, so an edit in place is seen."""
    return _sizes(np.frombuffer(offsets, dtype).tolist(), rows)


def offset_lookup(layer: Any, ids: Tensor, table: Any, name: str = "offsets") -> Lookup | None:
    """A list of tables is read `by_partner`."""
    by_partner = type(table) is list
    sizes = field_sizes(layer, table[0] if by_partner else table, name)
    if sizes is None or ids.ndim != 2 or ids.shape[1] != len(sizes):
        return None
    return lookup(ids, table, field_sizes=sizes, by_partner=by_partner)


def dense_rows(layer: Any, ids: Tensor, table: str) -> Tensor | None:
    rows = offset_lookup(layer, ids, children_of(layer)[table])
    return None if rows is None else rows.dense()
