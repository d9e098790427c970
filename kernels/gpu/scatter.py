"""The one way that kernels send back the gradient of a source."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.device_cache import IndexTables
from fastfm.gradients.listing import add_listed
from fastfm.gradients.tables import TableGradients
from fastfm.kernels.gpu.duplicates import combine_duplicates
from fastfm.kernels.gpu.gather import find_row, open_bag, stored_row
from fastfm.kernels.gpu.hot_rows import COPIES, find_copy, find_hot_rows, row_in_slot
from fastfm.kernels.gpu.launch import Kernel, static
from fastfm.kernels.gpu.source import FROZEN, Source, Spec
from fastfm.lookups.layout import Layout

_STORED = static("stored")  # a dense input's gradient, [B, F, ...]
_TRANSPOSED = static("transposed")  # the same, as [B, partners, F, D]
_ADDED = static("added")  # atomically, into the tables' gradient
_LISTED = static("listed")  # [F, B, ...], for `add_listed` to make sparse or to sum in a fixed order


class Sink(NamedTuple):
    rows: Tensor | None
    scales: Tensor | None
    starts: (
        Tensor | None
    )  # [F]: where each field's (or partner's) table begins in `rows`; negative if nowhere
    hot: Tensor | None = None  # with `copies`, as `hot_rows` describes them
    copies: Tensor | None = None
    mode: Any = static("none")


NO_SINK = Sink(None, None, None)


def open_sink(
    gradient: Tensor | TableGradients | None, batch: int, first_sample: int = 0, partners_first: bool = False
) -> Sink:
    """Where a kernel sends the gradient of `batch` samples from `first_sample` on.

    Follow the launch with `close_sink`.
    """
    if not isinstance(gradient, TableGradients):
        return (
            NO_SINK
            if gradient is None
            else Sink(gradient, None, None, mode=_TRANSPOSED if partners_first else _STORED)
        )
    x, dtype, group = gradient.x, sum_dtype(gradient.x.dtype), gradient.dense_group
    if adds_in_order(gradient) or gradient.sparse_group.tables:
        fields, *row = x.layout.shape
        return Sink(x.tables[0].new_empty(fields, batch, *row, dtype=dtype), None, None, mode=_LISTED)
    starts = _starts_by_field(x.layout, group.starts, x.device).tensors()[0] if len(x.tables) > 1 else None
    rows = gradient.start_dense(dtype) if group.tables else None
    values = gradient.start_values(dtype)
    return Sink(
        rows, values[first_sample:] if first_sample and values is not None else values, starts, mode=_ADDED
    )


def spread_hot_rows(sink: Sink, x: Source, spec: Spec, batch: int, offsets: Tensor | None = None) -> Sink:
    """The sink for a kernel that cannot combine duplicates, since a block holds only a sample or two."""
    if sink.mode is not _ADDED or sink.rows is None:
        return sink
    hot, copies = find_hot_rows(x, spec, offsets, batch, sink.rows.dtype)
    return sink._replace(hot=hot, copies=copies)


def adds_in_order(gradient: Any) -> bool:
    return isinstance(gradient, TableGradients) and torch.are_deterministic_algorithms_enabled()


def close_sink(sink: Sink, gradient: Any, first_sample: int = 0) -> None:
    if sink.mode is _LISTED and sink.rows is not None:
        add_listed(gradient, slice(first_sample, first_sample + sink.rows.shape[1]), sink.rows)
    elif sink.copies is not None:
        slots, fields, _, width = sink.copies.shape
        layout = gradient.x.layout
        partners = fields if layout.options.by_partner else 1  # elsewhere a row is in one piece
        _add_copies(
            slots * fields, sink=sink, FIELDS=fields, PARTNERS=partners, DIM=width // partners,
            BY_PARTNER=layout.options.by_partner, num_warps=1,
        )  # fmt: skip


@functools.lru_cache(maxsize=256)
def _starts_by_field(layout: Layout, starts: tuple[int, ...], device: torch.device) -> IndexTables:
    by_field = starts if layout.options.by_partner else [starts[field.table] for field in layout.fields]
    return IndexTables([by_field], device)


@triton.jit
def send_rows(
    sink: Sink,
    x: Source,
    batch: tl.tensor,
    sample: tl.tensor,
    field: tl.tensor,
    partner: tl.tensor,
    d: tl.tensor,
    grad: tl.tensor,
    ROUNDS: tl.constexpr = 0,
) -> None:
    """The reverse of `load_rows`. Each element is sent exactly once.

    `ROUNDS` of `combine_duplicates` need a `[samples, D]` tile of one field and partner.
    """
    S: tl.constexpr = x.spec
    known = (field >= 0) & (field < S.fields)
    live = (sample < batch) & known
    inside = (partner < S.partners) & (d < S.dim)
    if sink.mode != "added":
        if sink.mode == "stored":
            row = (sample * S.fields + field) * S.partners + partner
        elif sink.mode == "transposed":
            row = (sample * S.partners + partner) * S.fields + field
        else:
            row = (field * batch.to(tl.int64) + sample) * S.partners + partner
        tl.store(sink.rows + row * S.dim + d, grad, live & inside)
    elif not S.has_bags:
        add_entry(sink, x, sample * S.columns + field, field, known, live, partner, d, inside, grad, ROUNDS)
    else:
        start, width, longest, share = open_bag(x, sample, field, known, live)
        for slot in range(longest):
            add_entry(
                sink,
                x,
                start + slot,
                field,
                known,
                live & (slot < width),
                partner,
                d,
                inside,
                grad * share,
                ROUNDS,
            )


@triton.jit
def add_entry(
    sink: Sink,
    x: Source,
    entry: tl.tensor,
    field: tl.tensor,
    known: tl.tensor,
    live: tl.tensor,
    partner: tl.tensor,
    d: tl.tensor,
    inside: tl.tensor,
    grad: tl.tensor,
    ROUNDS: tl.constexpr,
) -> None:
    # Relaxed atomics: the default puts a memory barrier around each.
    S: tl.constexpr = x.spec
    row, present = find_row(x, entry, field, known, live)
    if sink.scales is not None:
        dots = tl.where(inside, grad * stored_row(x, row, field, known, partner, d, present & inside), 0.0)
        for axis in tl.static_range(len(entry.shape)):
            if entry.shape[axis] == 1:
                dots = tl.sum(dots, axis, keep_dims=True)
        tl.atomic_add(sink.scales + entry, dots, present, sem="relaxed")
    if sink.rows is not None:
        if x.scales is not None:
            grad *= tl.load(x.scales + entry, present, 0.0).to(grad.dtype)
        if S.has_frozen:
            present &= row != tl.load(x.fields + field + FROZEN * S.fields, known, 0)
        if ROUNDS > 0:
            grad, present = combine_duplicates(row, grad, present, ROUNDS)
        place, wanted = _locate_row(sink, row, field, known, present, partner, S.partners, S.by_partner)
        at = sink.rows
        if sink.hot is not None:
            copy, is_hot = find_copy(sink.hot, row, field, present, S)
            place = tl.where(is_hot, copy * S.partners + partner, place)
            # As integers, since AMD's compiler cannot choose between pointers. Both are whole allocations.
            at = tl.where(is_hot, tl.cast(sink.copies, tl.int64), at.to(tl.int64)).to(at.dtype)
            at = tl.multiple_of(at, (16,) * max(len(at.shape), 1))
        at, grad = tl.broadcast(at + place * S.dim + d, grad)
        tl.atomic_add(at, grad, wanted & inside, sem="relaxed")


@triton.jit
def _locate_row(
    sink: Sink,
    row: tl.tensor,
    field: tl.tensor,
    known: tl.tensor,
    present: tl.tensor,
    partner: tl.tensor,
    PARTNERS: tl.constexpr,
    BY_PARTNER: tl.constexpr,
) -> tuple:
    """A row's place in `sink.rows` as `[rows, D]`, and whether it is `present` in a table that wants one."""
    if sink.starts is not None:
        if BY_PARTNER:
            start = tl.load(sink.starts + partner, partner < PARTNERS, -1)
        else:
            start = tl.load(sink.starts + field, known, -1)
        row, present = row + start, present & (start >= 0)
    if not BY_PARTNER:
        row = row * PARTNERS + partner
    return row, present


@Kernel
def _add_copies(
    sink: Sink, FIELDS: tl.constexpr, PARTNERS: tl.constexpr, DIM: tl.constexpr, BY_PARTNER: tl.constexpr
) -> None:
    """A program adds up one hot row. Atomically, since the row may be hot in other fields too."""
    WIDTH: tl.constexpr = PARTNERS * DIM
    field = tl.program_id(0) % FIELDS
    row = row_in_slot(sink.hot, field, tl.program_id(0) // FIELDS)
    if row >= 0:
        copy = tl.program_id(0) * COPIES + tl.arange(0, COPIES)[:, None]
        for first in range(0, WIDTH, 128):
            place = tl.arange(0, 128) + first
            inside = place < WIDTH
            total = tl.sum(tl.load(sink.copies + copy * WIDTH + place[None, :], inside[None, :], 0.0), 0)
            at, wanted = _locate_row(
                sink, row, field, field < FIELDS, inside, place // DIM, PARTNERS, BY_PARTNER
            )
            tl.atomic_add(sink.rows + at * DIM + place % DIM, total, wanted, sem="relaxed")
