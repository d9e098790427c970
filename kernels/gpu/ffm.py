"""FFM, in square tiles of field pairs: x[i, j] and x[j, i] are then both read in runs."""

import functools
import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastfm.common.options import FFMOptions
from fastfm.common.pieces import pieces
from fastfm.kernels.gpu import linear as linear_term
from fastfm.kernels.gpu.gather import check_ids, load_rows
from fastfm.kernels.gpu.launch import Kernel, block_size, cdiv
from fastfm.kernels.gpu.linear import first_order
from fastfm.kernels.gpu.scatter import Sink, adds_in_order, close_sink, open_sink, send_rows, spread_hot_rows
from fastfm.kernels.gpu.source import Source, Spec, batch_major, optional_source, source_of
from fastfm.lookups.ids import some_samples
from fastfm.lookups.lookup import Lookup


@triton.jit
def _column(i: tl.tensor, j: tl.tensor, FIELDS: tl.constexpr) -> tl.tensor:
    """Where pair i < j stands in `triu_indices`."""
    return ((i * (2 * FIELDS - 3 - i) >> 1) + j - 1).to(tl.int64)


@Kernel
def _forward(
    out: tl.tensor,
    x: Source,
    linear: Source,
    batch: tl.int64,
    REDUCE: tl.constexpr,
    TILE: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    S: tl.constexpr = x.spec
    FLOAT: tl.constexpr = tl.float64 if S.double else tl.float32
    PAIRS: tl.constexpr = S.fields * (S.fields - 1) // 2
    sample = tl.program_id(0).to(tl.int64)
    total = tl.zeros((TILE, TILE, DIMS), FLOAT)
    for top in range(0, S.fields, TILE):
        i = top + tl.arange(0, TILE)[None, :, None]
        for left in range(top, S.fields, TILE):
            j = left + tl.arange(0, TILE)[:, None, None]
            listed = (i < j) & (j < S.fields)
            pair = sample * PAIRS + _column(i, j, S.fields)
            if REDUCE == "pair":
                total = tl.zeros((TILE, TILE, DIMS), FLOAT)
            for first_d in range(0, S.dim, DIMS):
                d = first_d + tl.arange(0, DIMS)[None, None, :]
                products = load_rows(x, batch, sample, i, j, d) * load_rows(x, batch, sample, j, i, d)
                if REDUCE == "none":
                    tl.store(out + pair * S.dim + d, products, listed & (d < S.dim))
                total += tl.where(listed, products, 0.0)
            if REDUCE == "pair":
                tl.store(out + pair, tl.sum(total, 2, keep_dims=True), listed)
    if REDUCE == "all":
        result = tl.sum(tl.sum(tl.sum(total, 2), 1), 0)
        if linear.data is not None:
            result += tl.sum(first_order(linear, batch, sample, 1, 32))
        tl.store(out + sample, result)
    check_ids(x, batch, 1, 32)
    check_ids(linear, batch, 1, 32)


@Kernel
def _backward(
    grad: tl.tensor,
    sink: Sink,
    x: Source,
    batch: tl.int64,
    GRAD_STRIDE: tl.constexpr,
    GRAD_PAIR_STRIDE: tl.constexpr,
    GRAD_D_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    S: tl.constexpr = x.spec
    TILES: tl.constexpr = (S.fields + TILE - 1) // TILE
    sample = (tl.program_id(0) // TILES).to(tl.int64)
    i = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)[None, :, None]
    for left in range(0, S.fields, TILE):
        j = left + tl.arange(0, TILE)[:, None, None]
        for first_d in range(0, S.dim, DIMS):
            d = first_d + tl.arange(0, DIMS)[None, None, :]
            at = grad + sample * GRAD_STRIDE
            if GRAD_PAIR_STRIDE or GRAD_D_STRIDE:
                at += (
                    _column(tl.minimum(i, j), tl.maximum(i, j), S.fields) * GRAD_PAIR_STRIDE
                    + d.to(tl.int64) * GRAD_D_STRIDE
                )
                scale = tl.load(at, (i != j) & (i < S.fields) & (j < S.fields) & (d < S.dim), 0.0)
            else:
                scale = tl.load(at)
            mirrored = load_rows(x, batch, sample, j, i, d)
            send_rows(
                sink, x, batch, sample, i, j, d, tl.where(i != j, scale.to(mirrored.dtype) * mirrored, 0.0)
            )


@functools.cache
def _blocks(spec: Spec) -> tuple[int, int, int]:
    """TILE, DIMS and warps."""
    dims = block_size(spec.dim, 16)
    tile = block_size(spec.fields, 8)
    return tile, dims, max(tile * tile * dims // 256, 1)


def forward(outputs: list[Tensor], x: Tensor | Lookup, linear: Lookup | None, options: FFMOptions) -> None:
    batch, fields, *_ = x.shape
    source, spec = source_of(batch_major(x), fields)
    tile, dims, warps = _blocks(spec)
    _forward(
        batch, out=outputs[0], x=source, linear=optional_source(linear), batch=batch, REDUCE=options.reduce,
        TILE=tile, DIMS=dims, num_warps=warps,
    )  # fmt: skip


def backward(
    grad: Tensor,
    outputs: list[Tensor],
    gradients: list[Any],
    x: Tensor | Lookup,
    linear: Lookup | None,
    options: FFMOptions,
) -> None:
    gradient, linear_gradient = gradients
    linear_term.backward(grad, linear_gradient, linear)
    if gradient is None:
        return
    grad, x = batch_major(grad), batch_major(x)
    batch, fields, *row = x.shape
    parts = [slice(0, batch)]
    if adds_in_order(gradient) and not gradient.sparse_group.tables:  # never list [B, F, F, D] at once
        parts = pieces(batch, fields * math.prod(row), grad.device)
    for samples in parts:
        source, spec = source_of(some_samples(x, samples), fields)
        part = some_samples(grad, samples)
        count, (tile, dims, warps) = part.shape[0], _blocks(spec)
        sink = spread_hot_rows(open_sink(gradient, count, samples.start), source, spec, count)
        stride, pair_stride, d_stride = (*part.stride(), 0, 0)[:3]
        _backward(
            count * cdiv(fields, tile), grad=part, sink=sink, x=source, batch=count, GRAD_STRIDE=stride,
            GRAD_PAIR_STRIDE=pair_stride, GRAD_D_STRIDE=d_stride, TILE=tile, DIMS=dims, num_warps=warps,
        )  # fmt: skip
        close_sink(sink, gradient, samples.start)
