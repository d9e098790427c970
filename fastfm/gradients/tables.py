"""The gradients of one lookup's tables and values, while a backward pass fills them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastfm.gradients.groups import table_groups
from fastfm.lookups.lookup import FIRST_TABLE, Lookup

_FRESH_PAGES = 2**23  # elements from which an allocation comes straight from the operating system


class TableGradients:
    """A backend sets `dense`, `values` and `sparse`. Whatever it leaves alone is zero."""

    def __init__(self, x: Lookup, needs: Sequence[bool]) -> None:
        """`needs` has a flag for each of `x.tensors()`."""
        self.x, self.values_wanted, self.wanted = x, needs[1], tuple(needs[FIRST_TABLE:])
        self.dense_group, self.sparse_group = table_groups(x.layout, self.wanted)
        self.dense: Tensor | None = None  # the dense group's stack, in the tables' dtype or wider
        self.values: Tensor | None = None  # shaped like the ids
        self.sparse: dict[int, Tensor] = {}  # by table
        self.listed: Tensor | None = None  # `listing`'s entries for the sparse group, until the last sample

    def start_dense(self, dtype: torch.dtype) -> Tensor:
        """`dense`, which starts as zeros."""
        if self.dense is None:
            self.dense = _zeros(self.x.tables[0], self.dense_group.length, dtype)
        return self.dense

    def start_values(self, dtype: torch.dtype) -> Tensor | None:
        """`values` if they are wanted, which start as zeros."""
        if self.values is None and self.values_wanted:
            self.values = self.x.ids.new_zeros(self.x.ids.shape, dtype=dtype)
        return self.values

    def set_sparse(self, slot: int, rows: Tensor, values: Tensor, coalesced: bool | None = None) -> None:
        """From `[1, n]` rows, and their gradients in the table's dtype."""
        table = self.x.tables[slot]
        self.sparse[slot] = torch.sparse_coo_tensor(
            rows,
            _with_rows_of(table, values),
            table.shape,
            device=table.device,
            check_invariants=False,
            is_coalesced=coalesced,
        )

    def finish(self) -> list[Tensor | None]:
        """A gradient for each of `x.tensors()`. Dense ones are views, which autograd does not copy."""
        x, dtype = self.x, self.x.dtype
        tables: list[Tensor | None] = [None] * len(x.tables)
        if self.dense_group.tables:
            stack = self.start_dense(dtype)
            stack = stack if stack.dtype == dtype else stack.to(dtype)
            parts = stack.split_with_sizes(self.dense_group.lengths) if len(tables) > 1 else (stack,)
            for slot in self.dense_group.tables:
                tables[slot] = _with_rows_of(x.tables[slot], parts[slot])
        for slot in self.sparse_group.tables:
            if slot not in self.sparse:
                self.set_sparse(slot, x.ids.new_empty(1, 0, dtype=torch.int64), x.tables[slot][:0].clone())
            tables[slot] = self.sparse[slot]
        return [None, self.start_values(dtype), None, *tables]


def _zeros(table: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    shape = (rows, *table.shape[1:])
    if table.is_cpu and math.prod(shape) >= _FRESH_PAGES and type(table) in (Tensor, torch.nn.Parameter):
        # Page faults can outweigh the whole op. numpy asks for huge pages, and does not clear them twice.
        return torch.from_numpy(np.zeros(shape, f"i{dtype.itemsize}")).view(dtype)
    return table.new_zeros(*shape, dtype=dtype)


def _with_rows_of(table: Tensor, grad: Tensor) -> Tensor:
    """Rows may travel flat, and a `[V]` table may share a buffer with a `[V, 1]` one."""
    return grad if grad.ndim == table.ndim else grad.view(grad.shape[0], *table.shape[1:])
