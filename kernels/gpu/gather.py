"""The one way that kernels read a source: offsets, bounds, padding, values and bags.

Indices broadcast against each other. Whatever is out of range reads as zero.
"""

import triton
import triton.language as tl

from fastfm.kernels.gpu.source import (
    ADDRESS,
    D_STRIDE,
    MEAN,
    OFFSET,
    PADDING,
    PARTNER_STRIDE,
    ROW_STRIDE,
    SIZE,
    START,
    WIDTH,
    Source,
)
from fastfm.lookups import layout

_NO_PADDING = tl.constexpr(layout.NO_PADDING)


@triton.jit
def load_rows(
    x: Source, batch: tl.tensor, sample: tl.tensor, field: tl.tensor, partner: tl.tensor, d: tl.tensor
) -> tl.tensor:
    """`x[sample, field, partner, d]`, in float32 or wider."""
    S: tl.constexpr = x.spec
    sample = sample.to(tl.int64)
    known = (field >= 0) & (field < S.fields)
    live = (sample < batch) & known
    inside = (partner < S.partners) & (d < S.dim)
    if x.ids is None:
        within = tl.cast(field, tl.int64) * S.field_stride + tl.cast(partner, tl.int64) * S.partner_stride
        at = x.data + sample * S.row_stride + within + d.to(tl.int64) * S.d_stride
        rows = tl.load(at, live & inside, 0.0).to(tl.float64 if S.double else tl.float32)
    elif not S.has_bags:
        rows = weighted_row(x, sample * S.columns + field, field, known, live, partner, d, inside)
    else:
        start, width, longest, share = open_bag(x, sample, field, known, live)
        rows = weighted_row(x, start, field, known, live, partner, d, inside)
        for slot in range(1, longest):
            rows += weighted_row(x, start + slot, field, known, live & (slot < width), partner, d, inside)
        rows *= share
    return rows


@triton.jit
def weighted_row(
    x: Source,
    entry: tl.tensor,
    field: tl.tensor,
    known: tl.tensor,
    live: tl.tensor,
    partner: tl.tensor,
    d: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    row, present = find_row(x, entry, field, known, live)
    stored = stored_row(x, row, field, known, partner, d, present & inside)
    if x.scales is not None:
        stored = tl.where(inside, stored * tl.load(x.scales + entry, present, 0.0).to(stored.dtype), 0.0)
    return stored


@triton.jit
def load_index(
    numbers: tl.tensor, at: tl.tensor, mask: tl.tensor, other: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """`numbers[at]`, loaded flat: Triton repeats a `[N, 1]` load for each element of a vector."""
    at = tl.cast(at, tl.int64)
    if S.dim > 1 and len(at.shape) > 1 and at.shape[-1] == 1 and at.numel == max(at.shape[0], at.shape[1]):
        flat = tl.load(numbers + at.reshape(at.numel), mask.broadcast_to(at.shape).reshape(at.numel), other)
        if len(at.shape) == 2:
            loaded = flat[:, None]
        elif at.shape[0] == 1:
            loaded = flat[None, :, None]
        else:
            loaded = flat[:, None, None]
    else:
        loaded = tl.load(numbers + at, mask, other)
    return loaded


@triton.jit
def find_row(x: Source, entry: tl.tensor, field: tl.tensor, known: tl.tensor, live: tl.tensor) -> tuple:
    """The table row of `ids.flatten()[entry]`, and whether it is in the table and is no padding.

    An id that strays into another field's rows is harmless here, and `check_ids` reports it.
    """
    S: tl.constexpr = x.spec
    row, present = load_index(x.ids, entry, live, 0, S).to(tl.int64), live
    if S.has_padding:
        present &= row != tl.load(x.fields + field + PADDING * S.fields, known, 0)
    if S.has_offsets:
        row += load_index(x.fields + OFFSET * S.fields, field, known, 0, S)
    return row, present & _is_below(row, x, field, known, S.rows is None)


@triton.jit
def _is_below(
    number: tl.tensor, x: Source, field: tl.tensor, known: tl.tensor, BY_FIELD: tl.constexpr
) -> tl.tensor:
    """Whether `number` is from 0 to below its field's size, or else the table's."""
    S: tl.constexpr = x.spec
    limit = (
        tl.load(x.fields + field + SIZE * S.fields, known, 0) if BY_FIELD else tl.full((), S.rows, tl.int64)
    )
    return number.to(tl.uint64) < limit.to(tl.uint64)  # a negative number wraps past any limit


@triton.jit
def stored_row(
    x: Source,
    row: tl.tensor,
    field: tl.tensor,
    known: tl.tensor,
    partner: tl.tensor,
    d: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """A row as its table holds it."""
    S: tl.constexpr = x.spec
    if S.by_partner:
        about, exists = x.fields + partner, partner < S.partners
    else:
        about, exists = x.fields + field, known
    if S.alignment:
        at = tl.load(about + ADDRESS * S.fields, exists, 0).to(x.data.dtype)
        at = tl.multiple_of(at, (S.alignment,) * max(len(at.shape), 1))  # or the loads are scalar
    else:
        at = x.data
    at += row * (tl.load(about + ROW_STRIDE * S.fields, exists, 0) if S.row_stride is None else S.row_stride)
    at += tl.cast(partner, tl.int64) * (
        tl.load(about + PARTNER_STRIDE * S.fields, exists, 0)
        if S.partner_stride is None
        else S.partner_stride
    )
    at += d.to(tl.int64) * (
        tl.load(about + D_STRIDE * S.fields, exists, 0) if S.d_stride is None else S.d_stride
    )
    return tl.load(at, mask, 0.0).to(tl.float64 if S.double else tl.float32)


@triton.jit
def open_bag(x: Source, sample: tl.tensor, field: tl.tensor, known: tl.tensor, live: tl.tensor) -> tuple:
    """A bag's first entry and width, the greatest width in the tile, and each entry's share of the bag."""
    S: tl.constexpr = x.spec
    about = x.fields + field
    start = sample * S.columns + tl.load(about + START * S.fields, known, 0)
    width = tl.load(about + WIDTH * S.fields, known, 0).to(tl.int32)
    longest = tl.max(width) if len(width.shape) > 0 else width
    share = tl.full(start.shape, 1.0, tl.float64 if S.double else tl.float32)
    if S.has_means:
        count = tl.zeros(start.shape, tl.int32)
        for slot in range(longest):
            count += find_row(x, start + slot, field, known, live & (slot < width))[1].to(tl.int32)
        share /= tl.where(tl.load(about + MEAN * S.fields, known, 0) != 0, tl.maximum(count, 1), 1).to(
            share.dtype
        )
    return start, width, longest, share


@triton.jit
def check_ids(x: Source, batch: tl.tensor, SAMPLES: tl.constexpr, THREADS: tl.constexpr) -> None:
    """Assert that this program's share of the ids is in range. Every forward kernel ends with this.

    An assertion ends in a barrier, so one inside `load_rows` would stop its loads from overlapping.
    """
    if x.ids is not None:
        S: tl.constexpr = x.spec
        bad = tl.zeros((THREADS,), tl.int1)
        step = tl.num_programs(0).to(tl.int64) * SAMPLES
        for first in range(tl.program_id(0).to(tl.int64) * SAMPLES, batch, step):
            for first_lane in range(0, SAMPLES * S.fields, THREADS):
                lane = first_lane + tl.arange(0, THREADS)
                sample, field, known = first + lane // S.fields, lane % S.fields, lane < SAMPLES * S.fields
                live = (sample < batch) & known
                if S.has_bags:
                    start, width, longest, _ = open_bag(x, sample, field, known, live)
                    for slot in range(longest):
                        bad |= is_bad(x, start + slot, field, known, live & (slot < width))
                else:
                    bad |= is_bad(x, sample * S.columns + field, field, known, live)
        tl.device_assert(~bad, "fastfm: an id is outside its field")


@triton.jit
def is_bad(x: Source, entry: tl.tensor, field: tl.tensor, known: tl.tensor, live: tl.tensor) -> tl.tensor:
    S: tl.constexpr = x.spec
    given = tl.load(x.ids + entry, live, 0).to(tl.int64)
    bad = live & ~_is_below(given, x, field, known, S.has_sizes)
    if S.has_padding:
        padding = tl.load(x.fields + field + PADDING * S.fields, known, 0)
        bad &= (given != padding) | (padding == _NO_PADDING)
    return bad
