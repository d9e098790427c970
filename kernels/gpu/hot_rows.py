"""Spreading the additions to a hot row over copies of it, for kernels whose blocks hold too few samples
to combine duplicates. `scatter.close_sink` then adds the copies to the row.

`hot` is an int64 `[F, BUCKETS + SLOTS]`, and -1 where empty. A field's hot row r has a slot s:
`hot[f, r % BUCKETS]` is `r * SLOTS + s`, and `hot[f, BUCKETS + s]` is r.
`copies` is `[slots, F, COPIES, partners * D]`. Only the slots in use are ever touched.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfm.kernels.gpu.gather import find_row, load_index
from fastfm.kernels.gpu.launch import Kernel
from fastfm.kernels.gpu.source import START, WIDTH, Source, Spec

COPIES = tl.constexpr(16)
_SLOTS = tl.constexpr(32)
_BUCKETS = tl.constexpr(1024)
_PROBES = tl.constexpr(256)  # a field's ids that are counted
_CANDIDATES = tl.constexpr(64)  # those of them that may turn out hot
_COPIED_ELEMENTS = 2**22
_SMALLEST_BATCH = 2048  # below it, queues are too short to be worth two launches


@triton.jit
def _probe(x: Source, offsets: tl.tensor, batch: tl.tensor, field: tl.tensor, COUNT: tl.constexpr) -> tuple:
    """The rows of `COUNT` of a field's ids, from all over the batch, and which are present."""
    S: tl.constexpr = x.spec
    lane, live = tl.arange(0, COUNT).to(tl.int64), tl.full((COUNT,), True, tl.int1)
    if offsets is not None:
        first = tl.load(offsets + field * batch).to(tl.int64)
        stop = tl.load(offsets + (field + 1) * batch).to(tl.int64)
        entry = first + lane * (stop - first) // COUNT
        live = (entry >= 0) & (entry < stop) & (entry < tl.load(offsets + S.fields * batch + 1))
    elif S.has_bags:
        start, width = (
            tl.load(x.fields + field + START * S.fields),
            tl.load(x.fields + field + WIDTH * S.fields),
        )
        entry = lane * batch // COUNT * S.columns + start + lane * (_PROBES // COUNT) % width
    else:
        entry = lane * batch // COUNT * S.columns + field
    return find_row(x, entry, field, field < S.fields, live)


@Kernel
def _find(
    hot: tl.tensor, copies: tl.tensor, x: Source, offsets: tl.tensor, batch: tl.int64, slots: tl.int32
) -> None:
    """A program lists one field's hot rows, and zeroes their copies."""
    S: tl.constexpr = x.spec
    field = tl.program_id(0).to(tl.int64)
    own = hot + field * (_BUCKETS + _SLOTS)
    tl.store(own + tl.arange(0, _BUCKETS), -1)
    tl.store(own + _BUCKETS + tl.arange(0, _SLOTS), -1)
    row, present = _probe(x, offsets, batch, field, _CANDIDATES)
    seen, counted = _probe(x, offsets, batch, field, _PROBES)
    count = tl.sum(((row[:, None] == seen[None, :]) & counted[None, :]).to(tl.int32), 1)
    # The commonest candidate wins a bucket, which also drops the repeats of a row.
    rank = tl.where(present, count * _CANDIDATES + tl.arange(0, _CANDIDATES), -1)
    bucket = (row & (_BUCKETS - 1)).to(tl.int32)
    best = tl.max(tl.where(bucket[:, None] == bucket[None, :], rank[None, :], -1), 1)
    chosen = present & (rank == best) & (count * slots >= _PROBES)  # so at most `slots` of them
    slot = tl.cumsum(chosen.to(tl.int32), 0) - 1
    tl.debug_barrier()  # other threads wrote the -1
    tl.store(own + bucket, row * _SLOTS + slot, chosen)
    tl.store(own + _BUCKETS + slot, row, chosen)
    LENGTH: tl.constexpr = COPIES * S.partners * S.dim
    for used in range(tl.sum(chosen.to(tl.int32))):
        for first in range(0, LENGTH, 1024):
            at = tl.arange(0, 1024) + first
            tl.store(copies + (field + used * S.fields) * LENGTH + at, 0.0, at < LENGTH)


def find_hot_rows(
    x: Source, spec: Spec, offsets: Tensor | None, batch: int, dtype: torch.dtype
) -> tuple[Tensor | None, Tensor | None]:
    """`hot` and `copies`, if they are worth having. Jagged `offsets` end with the number of ids."""
    shape = spec.fields, COPIES.value, spec.partners * spec.dim
    slots = min(_COPIED_ELEMENTS // max(shape[0] * shape[1] * shape[2], 1), _SLOTS.value)
    if batch < _SMALLEST_BATCH or slots < 2 or 0 in shape:
        return None, None
    hot = x.data.new_empty(spec.fields, _BUCKETS.value + _SLOTS.value, dtype=torch.int64)
    copies = x.data.new_empty(slots, *shape, dtype=dtype)
    _find(spec.fields, hot=hot, copies=copies, x=x, offsets=offsets, batch=batch, slots=slots, num_warps=8)
    return hot, copies


@triton.jit
def find_copy(hot: tl.tensor, row: tl.tensor, field: tl.tensor, present: tl.tensor, S: tl.constexpr) -> tuple:
    """Which row of `copies` this program adds to in place of `row`, and whether there is one."""
    listed = load_index(
        hot, field * (_BUCKETS + _SLOTS) + (row.to(tl.int32) & (_BUCKETS - 1)), present, -1, S
    )
    # Hashed, since the programs that share a field may be any number apart.
    copy = (tl.program_id(0).to(tl.uint32) * 0x61C88647 // (2**32 // COPIES)).to(tl.int32)
    slot = listed.to(tl.int32) & (_SLOTS - 1)
    return (slot * S.fields + tl.cast(field, tl.int32)) * COPIES + copy, (listed ^ slot) == row * _SLOTS


@triton.jit
def row_in_slot(hot: tl.tensor, field: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """Negative if the slot is not in use."""
    return tl.load(hot + field * (_BUCKETS + _SLOTS) + _BUCKETS + slot)
