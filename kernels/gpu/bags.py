"""Jagged bags: a warp for each, so that time follows the number of ids and not the longest bag."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from fastfm.gradients.listing import add_jagged
from fastfm.gradients.tables import TableGradients
from fastfm.kernels.gpu.gather import find_row, is_bad, load_rows, weighted_row
from fastfm.kernels.gpu.launch import Kernel, block_size
from fastfm.kernels.gpu.scatter import Sink, add_entry, adds_in_order, close_sink, open_sink, spread_hot_rows
from fastfm.kernels.gpu.source import MEAN, Source, Spec, batch_major, source_of
from fastfm.lookups.lookup import Lookup


@triton.jit
def _open_bag(x: Source, offsets: tl.tensor, batch: tl.tensor, SLOTS: tl.constexpr) -> tuple:
    """This program's sample, field, range of entries, each one's share, and whether its offsets are sound."""
    S: tl.constexpr = x.spec
    bag, bags = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    first, stop = tl.load(offsets + bag).to(tl.int64), tl.load(offsets + bag + 1).to(tl.int64)
    count = tl.load(offsets + bags + 1).to(tl.int64)
    sound = (first >= 0) & (first <= stop) & (stop <= count)
    sound &= ((bag > 0) | (first == 0)) & ((bag < bags - 1) | (stop == count))
    field, stop = bag // batch, tl.where(sound, stop, first)
    share = tl.full((), 1.0, tl.float64 if S.double else tl.float32)
    if S.has_means:
        members = stop - first
        if S.has_padding:
            present = tl.zeros((SLOTS,), tl.int64)
            for start in range(first, stop, SLOTS):
                entry = tl.arange(0, SLOTS).to(tl.int64) + start
                present += find_row(x, entry, field, field < S.fields, entry < stop)[1].to(tl.int64)
            members = tl.sum(present)
        is_mean = tl.load(x.fields + field + MEAN * S.fields) != 0
        share /= tl.where(is_mean, tl.maximum(members, 1), 1).to(share.dtype)
    return bag % batch, field, first, stop, share, sound


@Kernel
def _pool(
    out: tl.tensor, x: Source, offsets: tl.tensor, batch: tl.int64, SLOTS: tl.constexpr, DIMS: tl.constexpr
) -> None:
    S: tl.constexpr = x.spec
    sample, field, first, stop, share, sound = _open_bag(x, offsets, batch, SLOTS)
    known, bad = field < S.fields, tl.zeros((SLOTS, 1), tl.int1)
    for partner in range(S.partners):
        for first_d in range(0, S.dim, DIMS):
            d = first_d + tl.arange(0, DIMS)[None, :]
            total = tl.zeros((SLOTS, DIMS), share.dtype)
            for start in range(first, stop, SLOTS):
                entry = tl.arange(0, SLOTS)[:, None].to(tl.int64) + start
                total += weighted_row(x, entry, field, known, entry < stop, partner, d, d < S.dim)
                bad |= is_bad(x, entry, field, known, entry < stop)
            at = ((sample * S.fields + field) * S.partners + partner) * S.dim + d
            tl.store(out + at, tl.sum(total, 0, keep_dims=True) * share, d < S.dim)
    tl.device_assert(sound, "fastfm: offsets must rise from 0 to the number of ids")
    tl.device_assert(~bad, "fastfm: an id is outside its field")


@Kernel
def _spread(
    grad: Source,
    sink: Sink,
    x: Source,
    offsets: tl.tensor,
    batch: tl.int64,
    SLOTS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    S: tl.constexpr = x.spec
    ROUNDS: tl.constexpr = 1 if sink.hot is None else 0  # the copies already shorten the queues
    sample, field, first, stop, share, _ = _open_bag(x, offsets, batch, SLOTS)
    for partner in range(S.partners):
        for first_d in range(0, S.dim, DIMS):
            d = first_d + tl.arange(0, DIMS)[None, :]
            slopes = (load_rows(grad, batch, sample, field, partner, d) * share).broadcast_to(SLOTS, DIMS)
            for start in range(first, stop, SLOTS):
                entry = tl.arange(0, SLOTS)[:, None].to(tl.int64) + start
                known, live = field < S.fields, entry < stop
                add_entry(sink, x, entry, field, known, live, partner, d, d < S.dim, slopes, ROUNDS)


def _arguments(x: Lookup, spec: Spec) -> dict[str, Any]:
    """What both kernels take. Their offsets end with the number of ids."""
    offsets = functional.pad(x.offsets, (0, 1), value=len(x.ids))  # type: ignore[arg-type]
    dims = block_size(spec.dim, 128)
    return {"offsets": offsets, "batch": x.shape[0], "SLOTS": min(max(256 // dims, 4), 32), "DIMS": dims}


def pool(out: Tensor, x: Lookup) -> None:
    source, spec = source_of(x)
    _pool(len(out) * spec.fields, out=out, x=source, **_arguments(x, spec), num_warps=1)


def scatter(grad: Tensor, gradient: TableGradients, x: Lookup) -> None:
    if adds_in_order(gradient) or gradient.sparse_group.tables:
        return add_jagged(gradient, grad)
    source, spec = source_of(x)
    batch, shared = x.shape[0], _arguments(x, spec)
    sink = spread_hot_rows(open_sink(gradient, batch), source, spec, batch, shared["offsets"])
    upstream = source_of(batch_major(grad))[0]
    _spread(batch * spec.fields, grad=upstream, sink=sink, x=source, **shared, num_warps=1)
    close_sink(sink, gradient)
