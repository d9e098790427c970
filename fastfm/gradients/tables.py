"""Sending the gradient of a lookup's embeddings back to its tables and values."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.gradients import sparse
from fastfm.gradients.groups import Route, flat, lies_by_entry, routes_of, with_rows_of
from fastfm.gradients.runs import runs_of
from fastfm.lookups.lookup import Lookup
from fastfm.lookups.reading import columns_of, locate, masked, resolve, spread, stored_rows

_FRESH_PAGES = 2**23  # elements from which an allocation comes straight from the operating system
_WORTH_SORTING = 2**14  # entries


def split_dense(x: Lookup, wanted: Sequence[bool], buffer: Tensor) -> list[Tensor | None]:
    """Each table's part of the one dense gradient buffer, which autograd adopts without a copy."""
    route = routes_of(x.layout, tuple(wanted))[0]
    gradients: list[Tensor | None] = [None] * len(wanted)
    if route.tables:
        buffer = buffer if buffer.dtype == x.dtype else buffer.to(x.dtype)
        parts = buffer.split_with_sizes(route.lengths) if len(wanted) > 1 else (buffer,)
        for slot in route.tables:
            gradients[slot] = with_rows_of(x.tables[slot], parts[slot])
    return gradients


def zeroed_rows(table: Tensor, rows: int) -> Tensor:
    """A dense gradient for so many of `table`'s rows, in float32 or wider."""
    shape, dtype = (rows, *table.shape[1:]), sum_dtype(table.dtype)
    if table.is_cpu and math.prod(shape) >= _FRESH_PAGES and type(table) in (Tensor, torch.nn.Parameter):
        # Page faults can outweigh the whole op. numpy asks for huge pages, and does not clear them twice.
        return torch.from_numpy(np.zeros(shape, f"f{dtype.itemsize}"))
    return table.new_zeros(*shape, dtype=dtype)


class TableGradients:
    """The gradients of one lookup while a backward pass fills them, in float32 or wider.

    A backend does one of three things. It passes every sample to `add` once; or, where `direct` is set, adds
    into `dense` and `values` itself; or, where there is a `sole_route`, sums by row for `add_totals`.
    """

    def __init__(self, x: Lookup, values_wanted: bool, wanted: tuple[bool, ...]) -> None:
        self.x, self.wanted = x, wanted
        self._stacked, self._listed = routes_of(x.layout, wanted)
        self.starts = self._stacked.starts
        self.dense = zeroed_rows(x.tables[0], self._stacked.length)
        self.values = self.dense.new_zeros(x.ids.shape) if values_wanted else None
        self.direct = not self._listed.tables and not torch.are_deterministic_algorithms_enabled()
        self._kept: Tensor | None = None  # [B, entries, ...] for the sparse tables
        self._totals: list[tuple[Tensor, Tensor]] = []

    @property
    def sole_route(self) -> Route | None:
        """The route that every entry takes, if nothing else needs a gradient."""
        route = self._listed if self._listed.tables else self._stacked
        return route if self.values is None and len(route.tables) == len(self.wanted) else None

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
                dots = (grad * stored_rows(x, entries, lies_by_entry(grad))).flatten(2).sum(2)
                dots = dots if entries.share is None else dots * entries.share
                self.values[samples] = dots if entries.present is None else dots.where(entries.present, 0)
            if entries.weight is not None:
                grad = grad * spread(entries.weight, grad)
        if layout.options.by_partner:
            grad = grad.permute(2, 1, 0, 3).flatten(0, 1).transpose(0, 1)
        if self._stacked.tables:
            rows, present = locate(x, samples) if entries is None else entries[:2]
            self._accumulate(*self.targets(self._stacked, rows, present), self._stacked.pick(grad))
        if self._listed.tables:
            grad = self._listed.pick(grad)
            self._keep(samples, grad, borrowed and grad.data_ptr() == given.data_ptr())

    def add_totals(self, rows: Tensor, totals: Tensor) -> None:
        """Take the gradients of distinct, ascending `rows` of the sole route's stack."""
        if self._listed.tables:
            self._totals.append((rows, totals))
        else:
            _add_distinct_rows(self.dense, rows, totals)

    def targets(self, route: Route, rows: Tensor, present: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The row of each entry on a route, and False for those that get no gradient."""
        x, live = self.x, present
        if x.layout.has_frozen:
            moving = rows != columns_of(x).frozen
            live = moving if live is None else live & moving

        def routed(per_column: Tensor) -> Tensor:
            if x.layout.options.by_partner:
                per_column = per_column.t().repeat(len(x.tables), 1).t()
            return route.pick(per_column)

        return routed(rows), None if live is None else routed(live)

    def table_gradients(self) -> list[Tensor | None]:
        """The finished gradient of each table."""
        x, route, kept = self.x, self._listed, self._kept
        gradients = split_dense(x, self.wanted, self.dense)
        if route.tables:
            if kept is None or not kept.numel():
                listed = sparse.from_totals(x, route, self._totals)
            else:
                located = locate(x, by_field=lies_by_entry(kept))
                listed = sparse.from_entries(x, route, *self.targets(route, *located), kept)
            for slot, gradient in zip(route.tables, listed, strict=True):
                gradients[slot] = gradient
        return gradients

    def _accumulate(self, rows: Tensor, live: Tensor | None, grad: Tensor) -> None:
        by_entry, target = lies_by_entry(grad), self.dense
        rows, width = flat(self._stacked.stacked(rows), by_entry), math.prod(target.shape[1:])
        if target.is_cpu and width >= 16 and len(rows) >= _WORTH_SORTING:  # twice as fast as index_add_
            runs = runs_of(rows, None if live is None else flat(live, by_entry))
            _add_distinct_rows(target, runs.rows, runs.sum(flat(grad, by_entry).flatten(1)))
        else:
            _add_rows(target, rows, flat(grad if live is None else masked(grad, live), by_entry))

    def _keep(self, samples: slice, grad: Tensor, borrowed: bool) -> None:
        batch = self.x.ids.shape[0]
        if grad.shape[0] == batch and not borrowed:
            self._kept = grad
            return
        if self._kept is None:
            _, entries, *row = grad.shape
            if len(self._listed.tables) > 1 or lies_by_entry(grad):
                self._kept = grad.new_empty(entries, batch, *row).transpose(0, 1)
            else:
                self._kept = grad.new_empty(batch, entries, *row)
        self._kept[samples] = grad


def deliver(target: Tensor | TableGradients | None, samples: slice, grad: Tensor) -> None:
    """Hand some samples' gradient to a dense input or a lookup alike."""
    if isinstance(target, TableGradients):
        target.add(samples, grad)
    elif target is not None:
        target[samples] = grad


def _add_distinct_rows(target: Tensor, rows: Tensor, totals: Tensor) -> None:
    before = target.index_select(0, rows)
    target.index_copy_(0, rows, before.add_(totals.view_as(before)))


def _add_rows(target: Tensor, rows: Tensor, grad: Tensor) -> None:
    width = math.prod(target.shape[1:])
    if not (target.is_cpu and 0 < width < 16):
        target.index_add_(0, rows, with_rows_of(target, grad))
        return
    # Narrow rows add several times faster into a vector, and two numbers at a time as one complex.
    target, grad = target.view(-1), grad.flatten().contiguous()
    if width % 2 == 0 and grad.storage_offset() % 2 == 0:
        pair = target.dtype.to_complex()
        target, grad, width = target.view(pair), grad.view(pair), width // 2
    if width > 1:
        rows = torch.add(torch.arange(width, device=rows.device), rows[:, None], alpha=width).view(-1)
    target.scatter_add_(0, rows, grad)
