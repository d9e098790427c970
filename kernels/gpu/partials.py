"""Finishing a weight's gradient from per-program sums, in a fixed order."""

import triton.language as tl
from torch import Tensor

from fastfm.kernels.gpu.launch import Kernel


@Kernel
def _sum_rows(
    partials: tl.tensor,
    head: tl.tensor,
    tail: tl.tensor,
    count: tl.int64,
    split: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    total = tl.zeros((BLOCK,), partials.dtype.element_ty)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        total += tl.load(partials + row * count.to(tl.int64) + at, at < count, 0.0)
    if head is not None:
        tl.store(head + row, tl.sum(total), row < split)
    if tail is not None:
        tl.store(tail + row - split, tl.sum(total), row >= split)


def sum_partials(partials: Tensor, split: int, head: Tensor | None, tail: Tensor | None = None) -> None:
    """Sum each row of `partials`: the first `split` fill `head`, and the others `tail`."""
    rows, count = partials.shape
    _sum_rows(rows, partials, head, tail, count, split, 2048)
