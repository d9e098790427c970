"""Top-k of `[outer, length, inner]` where a column or k is too much for one thread: a program per column."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfm.kernels.gpu.activation import activate, activation_backward
from fastfm.kernels.gpu.launch import Kernel, block_size, cdiv
from fastfm.kernels.gpu.selection import to_key

_BLOCK = 512


@triton.jit
def _keys(
    column: tl.tensor, first: tl.tensor, length: tl.tensor, inner: tl.tensor, BLOCK: tl.constexpr
) -> tuple:
    position = first + tl.arange(0, BLOCK)
    return to_key(tl.load(column + position * inner.to(tl.int64), position < length, 0)), position


@triton.jit
def _count_from(
    threshold: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """How many keys reach `threshold`. The first block, `head`, stays in registers."""
    count = ((head >= threshold) & (tl.arange(0, BLOCK) < length)).to(tl.int32)
    for first in range(BLOCK, length, BLOCK):
        keys, position = _keys(column, first, length, inner, BLOCK)
        count += ((keys >= threshold) & (position < length)).to(tl.int32)
    return tl.sum(count)


@Kernel
def _choose(
    chosen_keys: tl.tensor,
    chosen: tl.tensor,
    x: tl.tensor,
    length: tl.int32,
    inner: tl.int64,
    k: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Find a threshold bit by bit, then list the k keys that pass it, and their positions, as they stand."""
    index = tl.program_id(0).to(tl.int64)
    column = x + index // inner * length * inner + index % inner
    head = _keys(column, 0, length, inner, BLOCK)[0]
    BITS: tl.constexpr = head.dtype.primitive_bitwidth
    threshold = tl.full((), -(2 ** (BITS - 1)), head.dtype)
    reach, above = length, tl.zeros((), tl.int32)  # keys from the threshold up, and keys known to beat it
    bit = tl.full((), BITS - 1, head.dtype)
    while (bit >= 0) & (reach > k):
        candidate = threshold ^ (tl.full((), 1, head.dtype) << bit)
        count = _count_from(candidate, head, column, length, inner, BLOCK)
        threshold, reach = tl.where(count >= k, candidate, threshold), tl.where(count >= k, count, reach)
        above = tl.where(count >= k, above, count)
        bit -= 1
    ties_left = tl.where(reach > k, k - above, k)
    slot = index * k
    for first in range(0, length, BLOCK):
        keys, position = _keys(column, first, length, inner, BLOCK)
        tied = ((keys == threshold) & (position < length)).to(tl.int32)
        taken = ((keys > threshold) & (position < length)) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties_left))
        at = slot + tl.cumsum(taken.to(tl.int32), 0) - 1
        tl.store(chosen_keys + at, keys, taken)
        tl.store(chosen + at, position, taken)
        slot += tl.sum(taken.to(tl.int32))
        ties_left -= tl.sum(tied)


@Kernel
def _emit(
    out: tl.tensor,
    positions: tl.tensor,
    x: tl.tensor,
    chosen: tl.tensor,
    order: tl.tensor,
    count: tl.int64,
    length: tl.int32,
    inner: tl.int64,
    k: tl.int32,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < count
    outer, slot, offset = at // inner // k, at // inner % k, at % inner
    listed = (outer * inner + offset) * k
    if order is not None:
        slot = tl.load(order + listed + slot, live, 0)
    position = tl.load(chosen + listed + slot, live, 0)
    tl.store(
        out + at,
        activate(tl.load(x + (outer * length + position) * inner + offset, live, 0), ACTIVATION),
        live,
    )
    if positions is not None:
        tl.store(positions + at, position, live)


@Kernel
def _put_back(
    out: tl.tensor,
    grad: tl.tensor,
    result: tl.tensor,
    positions: tl.tensor,
    count: tl.int64,
    length: tl.int32,
    inner: tl.int64,
    k: tl.int32,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < count
    slope = activation_backward(
        tl.load(grad + at, live, 0.0).to(out.dtype.element_ty), result, at, live, ACTIVATION
    )
    tl.store(
        out + (at // inner // k * length + tl.load(positions + at, live, 0)) * inner + at % inner, slope, live
    )


def select(
    out: Tensor, positions: Tensor | None, x: Tensor, by_position: bool, activation: str | None
) -> None:
    (outer, length, inner), k = x.shape, out.shape[1]
    keys = x.new_empty(outer * inner, k, dtype=torch.int64 if x.itemsize == 8 else torch.int32)
    chosen = torch.empty_like(keys, dtype=torch.int32)
    block = block_size(length, 8192, 128)
    _choose(
        outer * inner, chosen_keys=keys, chosen=chosen, x=x, length=length, inner=inner, k=k, BLOCK=block,
        num_warps=max(block // 512, 1),
    )  # fmt: skip
    order = None if by_position else keys.sort(dim=1, descending=True, stable=True).indices
    count = out.numel()
    _emit(
        cdiv(count, _BLOCK), out=out, positions=positions, x=x, chosen=chosen, order=order, count=count,
        length=length, inner=inner, k=k, ACTIVATION=activation, BLOCK=_BLOCK,
    )  # fmt: skip


def put_back(
    out: Tensor, grad: Tensor, result: Tensor | None, positions: Tensor, activation: str | None
) -> None:
    (_, length, inner), k, count = out.shape, grad.shape[1], grad.numel()
    _put_back(
        cdiv(count, _BLOCK), out=out.zero_(), grad=grad, result=result, positions=positions, count=count,
        length=length, inner=inner, k=k, ACTIVATION=activation, BLOCK=_BLOCK,
    )  # fmt: skip
