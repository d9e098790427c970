"""The host's side of the scatter: where a source's gradient is summed, and what becomes of the sums."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.pieces import pieces
from fastfm.gradients.tables import TableGradients
from fastfm.kernels.cpu.bags import scatter_bags
from fastfm.kernels.cpu.launch import Packed, pack
from fastfm.kernels.cpu.numbering import number_rows_
from fastfm.kernels.cpu.scatter import Sink, differentiate_values, scatter_rows, stack_rows
from fastfm.kernels.cpu.source import reach_of, source_of
from fastfm.kernels.cpu.threads import parts_for
from fastfm.lookups.layout import NO_ROW, Layout
from fastfm.lookups.lookup import Embeddings

_CPU = torch.device("cpu")
ENTRY_WORK = 16  # finding a row costs about as much as this many numbers


class _Stack(NamedTuple):
    """The tables that want a gradient, one after another. Those of `by_partner` lie side by side."""

    bounds: list[int]  # where each table starts, and the last ends
    starts: Tensor  # by field
    by_field: bool


@functools.lru_cache(maxsize=1024)
def _stack_of(layout: Layout, wanted: tuple[bool, ...]) -> _Stack:
    wanted = (any(wanted),) if layout.options.by_partner else wanted
    bounds = [
        0,
        *itertools.accumulate(rows * want for rows, want in zip(layout.table_rows, wanted, strict=False)),
    ]
    starts = [bounds[field.table] if wanted[field.table] else NO_ROW for field in layout.fields]
    by_field = len({(field.table, field.offset) for field in layout.fields}) == len(starts)
    return _Stack(bounds, torch.from_numpy(np.array(starts, np.int64)), by_field)


class Sender:
    """Sends one source's gradient to a tensor, to `TableGradients` or nowhere. Call `finish` last.

    Dense gradients of real tables are summed in place. Any others are summed for each distinct row first.
    """

    def __init__(
        self, gradient: Any, x: Embeddings, real: torch.dtype, sibling: "Sender | None" = None
    ) -> None:
        """`sibling` may have numbered the same rows already."""
        self.gradient, self.real, self.source = gradient, real, source_of(x, real)
        self.batch, self.fields, *row = x.shape
        self.row, self.width = row, math.prod(row)
        self.stack: Any = None
        self.numbers: Any = None
        self.distinct: Any = None
        if not isinstance(gradient, TableGradients):
            self.sums: Any = (
                gradient
                if gradient is None or gradient.dtype is real
                else torch.empty_like(gradient, dtype=real)
            )
            return
        x = gradient.x
        self.stack = _stack_of(x.layout, gradient.wanted)
        if not (gradient.sparse_group.tables or x.layout.options.by_partner) and x.dtype is real:
            self.sums = gradient.start_dense(real)
            return
        if (
            sibling is not None
            and sibling.numbers is not None
            and _have_same_rows(gradient, sibling.gradient)
        ):
            self.numbers, self.distinct = sibling.numbers, sibling.distinct
        else:
            self.numbers = x.ids.new_empty(x.ids.shape, dtype=torch.int64)
            parts = parts_for(self.numbers.numel() * ENTRY_WORK // 4)
            stack_rows(parts, real, rows=self.numbers, x=self.source, starts=self.stack.starts)
            self.distinct = number_rows_(self.numbers, self.stack.bounds[-1])
        self.sums = self.numbers.new_zeros(len(self.distinct), self.width, dtype=real)

    def sinks(self, owns_rows: bool) -> Iterator[tuple[Packed, int]]:
        """Each sink that an op's kernel is to fill, and its number of samples.

        Only a kernel that `owns_rows`, through `list_entries`, can add to a table. Others, and any whose
        lookup has values to train, store a piece of the batch as for a dense input, which is then scattered.
        """
        if owns_rows and not (self.stack and self.gradient.values_wanted):
            yield self._sink(0, self.batch), self.batch
            return
        parts = pieces(self.batch, self.fields * self.width, _CPU)
        if self.stack is None:
            yield from ((self._sink(each.start, each.stop), each.stop - each.start) for each in parts)
            return
        buffer = self.sums.new_empty(parts[0].stop, self.fields, self.width)
        for each in parts:
            origin = buffer.data_ptr() - each.start * self.fields * self.width * self.real.itemsize
            yield (
                pack(Sink(origin, self.width, 0, False, 0, 0, False, each.start, each.stop)),
                each.stop - each.start,
            )
            self.add(buffer[: each.stop - each.start], each)

    def add(self, grad: Tensor, samples: slice) -> None:
        """Scatter `[b, F, ...]`, the gradient of those samples' embeddings."""
        source = source_of(grad, self.real)
        entries = (
            self.gradient.x.ids.numel() * len(grad) // self.batch if self.stack else len(grad) * self.fields
        )
        parts = parts_for(entries * (self.width + ENTRY_WORK))
        sink = self._sink(samples.start, samples.stop)
        if self.stack and self.gradient.x.offsets is not None:  # whose gradient comes whole
            scatter_bags(parts, self.real, sink=sink, x=self.source, grad=grad)
        else:
            scatter_rows(parts, self.real, sink=sink, x=self.source, grad=source)
        if self.stack and self.gradient.values_wanted:
            values = self.gradient.start_values(self.real)
            differentiate_values(
                parts, self.real, out=values, x=self.source, grad=source, first_sample=samples.start
            )

    def _sink(self, first: int, stop: int) -> Packed:
        stack = self.stack
        sink = Sink(
            rows=0 if self.sums is None else self.sums.data_ptr(),
            width=self.width,
            reach=reach_of(self.width * self.real.itemsize),
            adds=stack is not None,
            starts=stack.starts.data_ptr() if stack else 0,
            numbers=0 if self.numbers is None else self.numbers.data_ptr(),
            by_field=bool(stack and stack.by_field),
            first=first,
            stop=stop,
        )
        return pack(sink)

    def finish(self) -> None:
        if self.stack is None and self.sums is not self.gradient:
            self.gradient.copy_(self.sums)
        elif self.numbers is not None:
            for slot, rows, sums in self._by_table():
                self._deliver(slot, rows, sums)

    def _by_table(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        x, rows, bounds = self.gradient.x, self.distinct, self.stack.bounds
        sums = self.sums if x.dtype is self.real else self.sums.to(x.dtype)
        slots = itertools.compress(itertools.count(), self.gradient.wanted)
        if x.layout.options.by_partner:
            by_partner = sums.view(len(rows), *self.row).transpose(0, 1).contiguous()
            yield from ((slot, rows, by_partner[slot]) for slot in slots)
        elif len(x.tables) == 1:
            yield from ((slot, rows, sums) for slot in slots)
        else:
            counts = np.diff(rows.numpy().searchsorted(bounds))
            own_rows = torch.from_numpy(rows.numpy() - np.repeat(bounds[:-1], counts)).split(counts.tolist())
            own_sums = sums.split(counts.tolist())
            yield from ((slot, own_rows[slot], own_sums[slot]) for slot in slots)

    def _deliver(self, slot: int, rows: Tensor, sums: Tensor) -> None:
        gradient = self.gradient
        start = gradient.dense_group.starts[slot]
        if start == NO_ROW:
            gradient.set_sparse(slot, rows[None], sums, coalesced=True)
        else:
            stack = gradient.start_dense(sums.dtype)[start:]
            stack.index_copy_(0, rows, sums.view(len(rows), *stack.shape[1:]))


def _have_same_rows(a: TableGradients, b: TableGradients) -> bool:
    first, second = a.x.layout, b.x.layout
    is_same_ids = a.x.ids.data_ptr() == b.x.ids.data_ptr() and a.x.ids.stride() == b.x.ids.stride()
    return (
        is_same_ids
        and a.x.ids.dtype is b.x.ids.dtype
        and (a.wanted, first.table_rows, first.fields) == (b.wanted, second.table_rows, second.fields)
    )


def sum_by_row(rows: Tensor, values: Tensor, table_rows: int) -> tuple[Tensor, Tensor]:
    """The distinct ones of `[n]` checked rows, and the sum of each one's `[n, width]` values."""
    (count, width), real = values.shape, sum_dtype(values.dtype)
    numbers = rows.clone(memory_format=torch.contiguous_format)
    distinct = number_rows_(numbers, table_rows)
    sums, source = values.new_zeros(len(distinct), width, dtype=real), source_of(values[:, None], real)
    sink = Sink(
        sums.data_ptr(),
        width,
        reach_of(width * real.itemsize),
        starts=0,
        adds=True,
        numbers=numbers.data_ptr(),
        by_field=False,
        first=0,
        stop=count,
    )
    scatter_rows(parts_for(count * (width + ENTRY_WORK)), real, sink=pack(sink), x=source, grad=source)
    return distinct, sums


def send_first_order(
    grad: Tensor, gradient: Any, linear: Any, real: torch.dtype, sibling: Sender | None
) -> None:
    """Every field of a sample gets that sample's `grad`, which is contiguous."""
    if gradient is not None:
        sender = Sender(gradient, linear, real, sibling)
        sender.add(grad.as_strided(linear.shape, (1, 0, 0)), slice(0, len(grad)))
        sender.finish()
