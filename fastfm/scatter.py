"""Sending the gradient of a lookup's embeddings back to its tables and values.

An entry is one id's gradient for one table. A sample has one entry per column of `ids`, or, `by_partner`,
one per table and column.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastfm.checks import sum_dtype
from fastfm.constants import index_tables
from fastfm.gather import Lookup
from fastfm.layout import NO_ROW, Layout
from fastfm.rows import columns_of, locate, masked, resolve, spread, stored_rows

_FRESH_PAGES = 2**23  # elements from which an allocation comes straight from the operating system


class _Route(NamedTuple):
    """Where a sample's entries go, among the tables that take dense gradients or among the sparse."""

    tables: tuple[int, ...]
    counts: tuple[int, ...]  # how many entries each of those tables takes
    entries: tuple[int, ...]  # which, table by table
    in_order: bool  # whether that is every entry, as they stand
    starts: tuple[int, ...]  # of every table's rows, were those tables stacked; NO_ROW for the others
    lengths: tuple[int, ...]  # of every table's part of that stack
    length: int


@functools.lru_cache(maxsize=1024)
def _route(layout: Layout, wanted: tuple[bool, ...], sparse: bool) -> _Route:
    targets = [field.table for field in layout.fields for _ in range(field.width)]
    if layout.options.by_partner:
        targets = [table for table in range(len(wanted)) for _ in targets]
    held = [want and is_sparse == sparse for want, is_sparse in zip(wanted, layout.sparse, strict=True)]
    tables = tuple(itertools.compress(range(len(held)), held))
    entries = sorted((entry for entry, table in enumerate(targets) if held[table]), key=targets.__getitem__)
    lengths = tuple(rows * hold for rows, hold in zip(layout.table_rows, held, strict=True))
    *starts, length = itertools.accumulate(lengths, initial=0)
    return _Route(
        tables,
        tuple(targets.count(table) for table in tables),
        tuple(entries),
        entries == list(range(len(targets))),
        tuple(start if hold else NO_ROW for start, hold in zip(starts, held, strict=True)),
        lengths,
        length,
    )


class _RouteTensors(NamedTuple):
    """For each entry on a route."""

    entry: Tensor
    table: Tensor
    start: Tensor


def _route_numbers(layout: Layout, wanted: tuple[bool, ...], sparse: bool) -> list[Sequence[int]]:
    route = _route(layout, wanted, sparse)
    tables = [table for table, count in zip(route.tables, route.counts, strict=True) for _ in range(count)]
    return [route.entries, tables, [route.starts[table] for table in tables]]


def dense_starts(layout: Layout, wanted: Sequence[bool]) -> tuple[tuple[int, ...], int]:
    """Where each table's rows begin in the one dense gradient buffer (or NO_ROW), and its length."""
    route = _route(layout, tuple(wanted), False)
    return route.starts, route.length


def split_dense(x: Lookup, wanted: Sequence[bool], buffer: Tensor) -> list[Tensor | None]:
    """Each table's part of the buffer, which autograd adopts without a copy."""
    route = _route(x.layout, tuple(wanted), False)
    gradients: list[Tensor | None] = [None] * len(wanted)
    if route.tables:
        buffer = buffer.to(x.dtype)
        parts = buffer.split_with_sizes(route.lengths) if len(wanted) > 1 else (buffer,)
        for slot in route.tables:
            gradients[slot] = _with_rows_of(x.tables[slot], parts[slot])
    return gradients


def zeroed_rows(table: Tensor, rows: int) -> Tensor:
    """A dense gradient for so many of `table`'s rows, in float32 or wider."""
    shape, dtype = (rows, *table.shape[1:]), sum_dtype(table.dtype)
    if table.is_cpu and math.prod(shape) >= _FRESH_PAGES and type(table) in (Tensor, torch.nn.Parameter):
        # Page faults can outweigh the whole op. numpy asks for huge pages, and does not clear them twice.
        return torch.from_numpy(np.zeros(shape, f"f{dtype.itemsize}"))
    return table.new_zeros(shape, dtype=dtype)


class RowGradients:
    """The gradients of one lookup while a backward pass fills them, in float32 or wider.

    A backend either passes every sample to `add` once, or, where `direct` is set, may add into `dense`
    and `values` itself.
    """

    def __init__(self, x: Lookup, values_wanted: bool, wanted: tuple[bool, ...]) -> None:
        self.x, self.wanted = x, wanted
        self._stacked, self._listed = _route(x.layout, wanted, False), _route(x.layout, wanted, True)
        self.starts = self._stacked.starts
        self.dense = zeroed_rows(x.tables[0], self._stacked.length)
        self.values = self.dense.new_zeros(x.ids.shape) if values_wanted else None
        self.direct = not self._listed.tables and not torch.are_deterministic_algorithms_enabled()
        self._kept: Tensor | None = None  # [B, entries, ...] for the sparse tables

    def add(self, samples: slice, grad: Tensor, borrowed: bool = False) -> None:
        """Take `[b, F, ...]`, the gradient of some samples' embeddings.

        Unless `borrowed`, it may become a sparse gradient's values, so leave it alone afterwards.
        """
        x, layout, given = self.x, self.x.layout, grad
        grad = grad.to(self.dense.dtype)
        entries = None
        if layout.has_bags or x.values is not None:
            entries = resolve(x, samples)
            if layout.has_bags:
                grad = grad.index_select(1, columns_of(x).field)
            if self.values is not None:
                dots = (grad * stored_rows(x, entries, _lies_by_entry(grad))).flatten(2).sum(2)
                dots = dots if entries.share is None else dots * entries.share
                self.values[samples] = dots if entries.present is None else dots.where(entries.present, 0)
            if entries.weight is not None:
                grad = grad * spread(entries.weight, grad)
        if layout.options.by_partner:
            grad = grad.permute(2, 1, 0, 3).flatten(0, 1).transpose(0, 1)
        if self._stacked.tables:
            rows, present = locate(x, samples) if entries is None else entries[:2]
            self._accumulate(*self._targets(rows, present, False), self._routed(grad, False))
        if self._listed.tables:
            grad = self._routed(grad, True)
            self._keep(samples, grad, borrowed and grad.data_ptr() == given.data_ptr())

    def sparse_gradients(self) -> dict[int, Tensor]:
        """The COO gradient of each sparse table, by its index."""
        x, route, grad = self.x, self._listed, self._kept
        if not route.tables:
            return {}
        if grad is None or not grad.numel():
            return {slot: _empty_coo(x.tables[slot]) for slot in route.tables}
        rows, live = self._targets(*locate(x), True)
        several = len(route.tables) > 1
        by_entry = several or _lies_by_entry(grad)
        grad = _flat(grad, by_entry).contiguous()
        if grad.dtype != x.dtype:
            keys = rows + self._tensors(True).start if several else rows
            keys = keys if live is None else keys.where(live, NO_ROW)
            grad = _summed_into_first(_flat(keys, by_entry), grad).to(x.dtype)
        # Optimizers move every row that a gradient names, even with zeros, so skipped entries are dropped.
        # Off the CPU that would wait for the device: there they add -0.0 to a row that the batch touches
        # anyway. Where it touches none, the gradient is -0.0 throughout, which fastfm.optim reads as empty.
        if live is not None and not _can_drop(rows):
            rows = rows.where(live, self._touched(rows.where(live, 0)))
            grad, live = grad.where(spread(_flat(live, by_entry), grad), -0.0), None
        rows = _flat(rows, by_entry)
        if rows.data_ptr() == x.ids.data_ptr():  # which the caller may overwrite before the optimizer's step
            rows = rows.clone()
        counts = [count * x.ids.shape[0] for count in route.counts]
        if live is not None:
            live = _flat(live, by_entry)
            counts = [int(each.sum()) for each in live.split_with_sizes(counts)]
            kept = live.nonzero().squeeze(1)
            rows, grad = rows.index_select(0, kept), grad.index_select(0, kept)
        indices = rows[None].split_with_sizes(counts, 1) if several else (rows[None],)
        values = grad.split_with_sizes(counts) if several else (grad,)
        return {
            slot: _coo(x.tables[slot], index, value)
            for slot, index, value in zip(route.tables, indices, values, strict=True)
        }

    def _tensors(self, sparse: bool) -> _RouteTensors:
        x = self.x
        return _RouteTensors(*index_tables(_route_numbers, (x.layout, self.wanted, sparse), x.ids.device))

    def _routed(self, per_entry: Tensor, sparse: bool) -> Tensor:
        """The entries of `[b, entries, ...]` that are on a route, in its order."""
        in_order = (self._listed if sparse else self._stacked).in_order
        return per_entry if in_order else per_entry.index_select(1, self._tensors(sparse).entry)

    def _targets(self, rows: Tensor, present: Tensor | None, sparse: bool) -> tuple[Tensor, Tensor | None]:
        """The row of each entry on a route, and False for those that get no gradient."""
        x, live = self.x, present
        if x.layout.has_frozen:
            moving = rows != columns_of(x).frozen
            live = moving if live is None else live & moving

        def routed(per_column: Tensor) -> Tensor:
            if x.layout.options.by_partner:
                per_column = per_column.t().repeat(len(x.tables), 1).t()
            return self._routed(per_column, sparse)

        return routed(rows), None if live is None else routed(live)

    def _accumulate(self, rows: Tensor, live: Tensor | None, grad: Tensor) -> None:
        if len(self._stacked.tables) > 1:
            rows = rows + self._tensors(False).start
        if live is not None:
            grad = masked(grad, live)
        by_entry = _lies_by_entry(grad)
        _add_rows(self.dense, _flat(rows, by_entry), _flat(grad, by_entry))

    def _keep(self, samples: slice, grad: Tensor, borrowed: bool) -> None:
        batch = self.x.ids.shape[0]
        if grad.shape[0] == batch and not borrowed:
            self._kept = grad
            return
        if self._kept is None:
            _, entries, *row = grad.shape
            if len(self._listed.tables) > 1 or _lies_by_entry(grad):
                self._kept = grad.new_empty(entries, batch, *row).transpose(0, 1)
            else:
                self._kept = grad.new_empty(batch, entries, *row)
        self._kept[samples] = grad

    def _touched(self, rows: Tensor) -> Tensor:
        """For each entry of a sample, the largest of `rows` in its sparse table."""
        if len(self._listed.tables) == 1:
            return rows.amax()
        largest = rows.amax(0)
        if len(self._listed.entries) == len(self._listed.tables):
            return largest
        table = self._tensors(True).table
        return rows.new_zeros(len(self.wanted)).scatter_reduce_(0, table, largest, "amax")[table]


def deliver(target: Tensor | RowGradients | None, samples: slice, grad: Tensor) -> None:
    """Hand some samples' gradient to a dense input or a lookup alike."""
    if isinstance(target, RowGradients):
        target.add(samples, grad)
    elif target is not None:
        target[samples] = grad


def _add_rows(target: Tensor, rows: Tensor, grad: Tensor) -> None:
    width = math.prod(target.shape[1:])
    if not (target.is_cpu and 0 < width < 16):
        target.index_add_(0, rows, _with_rows_of(target, grad))
        return
    # Narrow rows add several times faster into a vector, and two numbers at a time as one complex.
    target, grad = target.view(-1), grad.flatten().contiguous()
    if width % 2 == 0 and grad.storage_offset() % 2 == 0:
        pair = target.dtype.to_complex()
        target, grad, width = target.view(pair), grad.view(pair), width // 2
    if width > 1:
        rows = torch.add(torch.arange(width, device=rows.device), rows[:, None], alpha=width).view(-1)
    target.scatter_add_(0, rows, grad)


def _can_drop(rows: Tensor) -> bool:
    return rows.is_cpu


def _lies_by_entry(grad: Tensor) -> bool:
    return grad.stride(0) < grad.stride(1)


def _flat(per_entry: Tensor, by_entry: bool) -> Tensor:
    """`[b, entries, ...]` as `[n, ...]`, sample by sample or entry by entry."""
    return (per_entry.transpose(0, 1) if by_entry else per_entry).flatten(0, 1)


def _summed_into_first(keys: Tensor, grad: Tensor) -> Tensor:
    """torch sums duplicates in the table's precision, so the first takes their sum and the rest zero."""
    ordered, origin = keys.sort(stable=True)
    return torch.zeros_like(grad).index_add_(0, origin[torch.searchsorted(ordered, keys.contiguous())], grad)


def _with_rows_of(table: Tensor, grad: Tensor) -> Tensor:
    """A `[V]` table's rows travel as `[1]`, and may share a buffer with a `[V, 1]` table's."""
    return grad if grad.ndim == table.ndim else grad.view(grad.shape[0], *table.shape[1:])


def _coo(table: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(indices, _with_rows_of(table, values), table.shape, check_invariants=False)


def _empty_coo(table: Tensor) -> Tensor:
    return _coo(table, table.new_empty(1, 0, dtype=torch.int64), table.new_empty(0, *table.shape[1:]))
