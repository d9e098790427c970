"""k-max pooling of contiguous `[outer, length, inner]`, one column per thread."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fastfm.common.options import PoolOptions
from fastfm.kernels.gpu import tall
from fastfm.kernels.gpu.launch import Kernel, cdiv, even_share
from fastfm.kernels.gpu.selection import (
    MAX_LENGTH,
    max_k,
    nothing_selected,
    offer,
    plan_selection,
    plan_unpooling,
    store_selected,
    unpool,
)

_BLOCK = 128  # one column for each thread of four warps
_SHORT = 256
_ROWS = 48


@Kernel
def _select(
    out: tl.tensor,
    positions: tl.tensor,
    x: tl.tensor,
    columns: tl.int64,
    length: tl.int32,
    inner: tl.int64,
    ACTIVATION: tl.constexpr,
    T: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, outer = index < columns, index // inner
    column = x + index + outer * (length - 1) * inner
    keys, ties = nothing_selected(BLOCK, T)
    reading = column
    for first in range(0, length, T.chunk):
        values = ()
        for r in tl.static_range(T.chunk):
            values += (tl.load(reading, live & (first + r < length), 0),)
            reading += inner
        keys, ties = offer(keys, ties, values, first, length, T)
    at = index + outer * (T.k - 1) * inner
    store_selected(out, positions, at, inner, live, keys, ties, column, ACTIVATION, T)


@Kernel
def _put_back(
    out: tl.tensor,
    grad: tl.tensor,
    result: tl.tensor,
    positions: tl.tensor,
    columns: tl.int64,
    length: tl.int32,
    inner: tl.int64,
    U: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, outer = index < columns, index // inner
    at, writing = index + outer * (U.k - 1) * inner, out + index + outer * (length - 1) * inner
    for first in range(0, length, len(U.rows)):
        rows = unpool(grad, result, positions, at, inner, live, first, U)[0]
        for r in tl.static_range(len(U.rows)):
            tl.store(writing, rows[r], live & (first + r < length))
            writing += inner


def select(
    out: Tensor, positions: Tensor | None, x: Tensor, by_position: bool, activation: str | None = None
) -> None:
    (outer, length, inner), k = x.shape, out.shape[1]
    columns = outer * inner
    if k > max_k(x.itemsize == 8) or (length > _SHORT and (columns < 64 * length or length > MAX_LENGTH)):
        tall.select(out, positions, x, by_position, activation)
    else:
        plan = plan_selection(k, length, by_position, x.itemsize == 8)
        _select(
            cdiv(columns, _BLOCK), out=out, positions=positions, x=x, columns=columns, length=length,
            inner=inner, ACTIVATION=activation, T=plan, BLOCK=_BLOCK,
        )  # fmt: skip


def put_back(
    out: Tensor, grad: Tensor, result: Tensor | None, positions: Tensor, activation: str | None = None
) -> None:
    """Fill `out` with the gradient of `select`'s input."""
    (outer, length, inner), k = out.shape, grad.shape[1]
    if k > max_k(False) or length > _SHORT:
        tall.put_back(out, grad, result, positions, activation)
    else:
        rows = tuple(range(even_share(length, _ROWS)))
        plan = plan_unpooling(k, rows, activation, tl.float64 if out.dtype == torch.float64 else tl.float32)
        _put_back(
            cdiv(outer * inner, _BLOCK), out=out, grad=grad, result=result, positions=positions,
            columns=outer * inner, length=length, inner=inner, U=plan, BLOCK=_BLOCK,
        )  # fmt: skip


def forward(outputs: list[Tensor], x: Tensor, options: PoolOptions) -> None:
    select(outputs[0], outputs[1] if len(outputs) == 2 else None, x.contiguous(), options.by_position)


def backward(
    grad: Tensor, outputs: list[Tensor], gradients: list[Any], x: Tensor, options: PoolOptions
) -> None:
    put_back(gradients[0], grad.contiguous(), None, outputs[1])
