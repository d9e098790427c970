"""Finishing a weight's gradient from per-program sums, in a fixed order."""

import triton.language as tl
from torch import Tensor

from fastfm.kernels.gpu.launch import Kernel, cdiv


@Kernel
def _sum_rows(
    partials: tl.tensor,
    head: tl.tensor,
    tail: tl.tensor,
    rows: tl.int32,
    count: tl.int64,
    split: tl.int32,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS, BLOCK), partials.dtype.element_ty)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)[None, :]
        total += tl.load(
            partials + row[:, None] * count.to(tl.int64) + at, (at < count) & (row[:, None] < rows), 0.0
        )
    if head is not None:
        tl.store(head + row, tl.sum(total, 1), row < split)
    if tail is not None:
        tl.store(tail + row - split, tl.sum(total, 1), (row >= split) & (row < rows))


def sum_partials(partials: Tensor, split: int, head: Tensor | None, tail: Tensor | None = None) -> None:
    """Sum each row of `partials`: the first `split` fill `head`, and the others `tail`."""
    rows, count = partials.shape
    height, block = (128, 8) if rows > 4096 else (1, 2048)  # bounded buffers of many rows have short ones
    _sum_rows(
        cdiv(rows, height), partials=partials, head=head, tail=tail, rows=rows, count=count, split=split,
        ROWS=height, BLOCK=block,
    )  # fmt: skip
