"""Pair dot products and FwFM: each sample's Gram matrix, tile by tile, on tensor cores."""

# Tuples of registers grow in compile-time loops, where mypy fixes their length.
# mypy: disable-error-code="assignment"

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import PairwiseOptions
from fastfm.kernels.gpu import linear as linear_term
from fastfm.kernels.gpu.gather import check_ids, load_rows
from fastfm.kernels.gpu.launch import Kernel, block_size, cdiv
from fastfm.kernels.gpu.linear import first_order
from fastfm.kernels.gpu.partials import sum_partials
from fastfm.kernels.gpu.scatter import Sink, close_sink, open_sink, send_rows, spread_hot_rows
from fastfm.kernels.gpu.source import Source, Spec, batch_major, optional_source
from fastfm.kernels.gpu.tensor_cores import (
    Arithmetic,
    allows_tf32,
    arithmetic,
    multiply_parts,
    operand_source,
    split,
)
from fastfm.lookups.lookup import Lookup

_PARTIAL_ELEMENTS = 2**20


@dataclass(frozen=True, eq=False)
class Plan(Arithmetic):
    size: int  # fields, `first` included
    pairs: int
    lower: bool
    diagonal: bool
    tile: int
    held: int  # tiles of fields in registers at once: all of them, or one
    places: tuple[tuple[int, int], ...]  # the pairs of held tiles that have results
    dims: int
    warps: int


@functools.cache
def _plan(spec: Spec, has_first: bool, options: PairwiseOptions, dtype: torch.dtype, tf32: bool) -> Plan:
    size = spec.fields + has_first
    tile = 16 if size <= 16 or 32 < size <= 48 else 32
    pairs = size * (size + 1 if options.diagonal else size - 1) // 2
    dims = block_size(spec.dim, 16 if spec.double else 32, 16)
    held = 3 if 32 < size <= 48 else 1
    places = tuple((j, i) if options.lower else (i, j) for i in range(held) for j in range(i, held))
    warps = 1 if tile == 16 else 2
    return Plan(*arithmetic(dtype, tf32), size, pairs, *options, tile, held, places, dims, warps)


def _prepare(
    x: Tensor | Lookup, first: Tensor | None, options: PairwiseOptions, dtype: torch.dtype
) -> tuple[Source, Spec, Source, Plan]:
    source, spec = operand_source(x)
    head = optional_source(None if first is None else batch_major(first)[:, None])
    return source, spec, head, _plan(spec, first is not None, options, dtype, allows_tf32())


@triton.jit
def _load(
    x: Source,
    first: Source,
    batch: tl.tensor,
    sample: tl.tensor,
    top: tl.tensor,
    d: tl.tensor,
    P: tl.constexpr,
) -> tuple:
    """`P.held` tiles `[tile, dims]`, of the fields from `top` on."""
    tiles = ()
    for n in tl.static_range(P.held):
        field = tl.arange(0, P.tile)[:, None] + top + n * P.tile
        if first.data is None:
            rows = load_rows(x, batch, sample, field, 0, d)
        else:
            rows = load_rows(x, batch, sample, field - 1, 0, d) + load_rows(first, batch, sample, field, 0, d)
        tiles += (rows,)
    return tiles


@triton.jit
def _zeros(COUNT: tl.constexpr, WIDTH: tl.constexpr, P: tl.constexpr) -> tuple:
    tiles = ()
    for _ in tl.static_range(COUNT):
        tiles += (tl.full((P.tile, WIDTH), -0.0, P.total),)  # the compiler drops additions of -0.0
    return tiles


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """`a @ b`. The compiler merges repeated splits of a tile."""
    return multiply_parts(split(a, P), split(b, P), P)


@triton.jit
def _pairs(top: tl.tensor, left: tl.tensor, P: tl.constexpr) -> tuple:
    """For a tile of pairs (i, j) from (top, left) on: the result's column, and whether there is one."""
    i, j = tl.arange(0, P.tile)[:, None] + top, tl.arange(0, P.tile)[None, :] + left
    if P.lower:
        column = (i * (i + 1 if P.diagonal else i - 1) >> 1) + j
        listed = (j <= i if P.diagonal else j < i) & (i < P.size)
    else:
        SKIP: tl.constexpr = 0 if P.diagonal else 1
        column = (i * (2 * P.size - 1 - 2 * SKIP - i) >> 1) + j - SKIP
        listed = (j >= i + SKIP) & (j < P.size)
    return column, listed


@Kernel
def _forward(
    out: tl.tensor,
    x: Source,
    first: Source,
    weight: tl.tensor,
    linear: Source,
    batch: tl.int64,
    P: tl.constexpr,
) -> None:
    S: tl.constexpr = x.spec
    sample = tl.program_id(0).to(tl.int64)
    SPAN: tl.constexpr = P.held * P.tile
    weighted = tl.zeros((P.tile, P.tile), P.total)
    for top in range(0, P.size, SPAN):
        for left in range(0 if P.lower else top, top + 1 if P.lower else P.size, SPAN):
            dots = _zeros(len(P.places), P.tile, P)
            for first_d in range(0, S.dim, P.dims):
                d = first_d + tl.arange(0, P.dims)[None, :]
                a = _load(x, first, batch, sample, top, d, P)
                b = a if P.size <= SPAN else _load(x, first, batch, sample, left, d, P)
                updated = ()
                for n in tl.static_range(len(P.places)):
                    updated += (dots[n] + _product(a[P.places[n][0]], tl.trans(b[P.places[n][1]]), P),)
                dots = updated
            for n in tl.static_range(len(P.places)):
                column, listed = _pairs(top + P.places[n][0] * P.tile, left + P.places[n][1] * P.tile, P)
                if weight is None:
                    tl.store(out + sample * P.pairs + column, dots[n], listed)
                else:
                    factors = tl.load(weight + column, listed, 0.0).to(P.total)
                    weighted += tl.where(listed, dots[n], 0.0) * factors
    if weight is not None:
        result = tl.sum(weighted)
        if linear.data is not None:
            result += tl.sum(first_order(linear, batch, sample, 1, 32))
        tl.store(out + sample, result)
    check_ids(x, batch, 1, 32 * P.warps)
    check_ids(linear, batch, 1, 32 * P.warps)


@triton.jit
def _factors(
    by_pair: tl.tensor, STRIDE: tl.constexpr, top: tl.tensor, left: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """A tile of the triangular matrix whose entries `by_pair` lists."""
    column, listed = _pairs(top, left, P)
    return tl.load(by_pair + (column if STRIDE == 1 else column.to(tl.int64) * STRIDE), listed, 0.0).to(
        P.total
    )


@Kernel
def _backward(
    grad: tl.tensor,
    sink: Sink,
    x: Source,
    first_sink: Sink,
    first: Source,
    weight: tl.tensor,
    batch: tl.int64,
    GRAD_STRIDE: tl.constexpr,
    GRAD_PAIR_STRIDE: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """The held fields get (T + T.t()) @ x, where T is the triangular matrix of pair gradients."""
    S: tl.constexpr = x.spec
    SPAN: tl.constexpr = P.held * P.tile
    SPANS: tl.constexpr = max((P.size + SPAN - 1) // SPAN, 1)
    STRIDE: tl.constexpr = GRAD_PAIR_STRIDE if weight is None else 1
    sample, top = (tl.program_id(0) // SPANS).to(tl.int64), tl.program_id(0) % SPANS * SPAN
    by_pair = grad + sample * GRAD_STRIDE if weight is None else weight
    for first_d in range(0, S.dim, P.dims):
        d = first_d + tl.arange(0, P.dims)[None, :]
        sums = _zeros(P.held, P.dims, P)
        for left in range(0, P.size, SPAN):
            others, updated = _load(x, first, batch, sample, left, d, P), ()
            for m in tl.static_range(P.held):
                rows = sums[m]
                for n in tl.static_range(P.held):
                    # Off the diagonal one of the two terms is zero. The compiler merges repeated loads.
                    i, j = top + m * P.tile, left + n * P.tile
                    if m == n:
                        factors = _factors(by_pair, STRIDE, i, j, P) + tl.trans(
                            _factors(by_pair, STRIDE, j, i, P)
                        )
                    elif (m > n) == P.lower:
                        factors = _factors(by_pair, STRIDE, i, j, P)
                    else:
                        factors = tl.trans(_factors(by_pair, STRIDE, j, i, P))
                    rows += _product(factors, others[n], P)
                updated += (rows,)
            sums = updated
        for m in tl.static_range(P.held):
            field, rows = tl.arange(0, P.tile)[:, None] + top + m * P.tile, sums[m]
            if weight is not None:
                rows *= tl.load(grad + sample * GRAD_STRIDE).to(P.total)
            if sink.mode != "none":
                send_rows(sink, x, batch, sample, field if first.data is None else field - 1, 0, d, rows)
            if first_sink.mode != "none" and m == 0:
                send_rows(first_sink, first, batch, sample, field, 0, d, rows)


@Kernel
def _weight_backward(
    partials: tl.tensor,
    grad: tl.tensor,
    x: Source,
    batch: tl.int64,
    splits: tl.int32,
    GRAD_STRIDE: tl.constexpr,
    SAMPLES: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """One tile of the Gram matrix, weighted by `grad` and summed over a share of the batch."""
    S: tl.constexpr = x.spec
    TILES: tl.constexpr = (P.size + P.tile - 1) // P.tile
    WIDTH: tl.constexpr = SAMPLES * P.dims
    share = tl.program_id(0) // (TILES * TILES)
    top, left = tl.program_id(0) // TILES % TILES * P.tile, tl.program_id(0) % TILES * P.tile
    if top <= left:
        lane = tl.arange(0, P.tile)
        dots = tl.zeros((P.tile, P.tile), P.total)
        for first in range(share.to(tl.int64) * SAMPLES, batch, splits.to(tl.int64) * SAMPLES):
            sample = first + tl.arange(0, SAMPLES)[None, :, None]
            scale = tl.load(grad + sample * GRAD_STRIDE, sample < batch, 0.0).to(P.total)
            for first_d in range(0, S.dim, P.dims):
                d = first_d + tl.arange(0, P.dims)[None, None, :]
                a = load_rows(x, batch, sample, top + lane[:, None, None], 0, d) * scale
                b = load_rows(x, batch, sample, left + lane[:, None, None], 0, d)
                dots += _product(a.reshape(P.tile, WIDTH), tl.trans(b.reshape(P.tile, WIDTH)), P)
        column, listed = _pairs(top, left, P)
        tl.store(partials + column.to(tl.int64) * splits + share, dots, listed)


def forward(
    outputs: list[Tensor],
    x: Tensor | Lookup,
    first: Tensor | None,
    pair_weight: Tensor | None,
    linear: Lookup | None,
    options: PairwiseOptions,
) -> None:
    out, batch = outputs[0], outputs[0].shape[0]
    source, _, head, plan = _prepare(x, first, options, out.dtype)
    weight = None if pair_weight is None else pair_weight.contiguous()
    _forward(
        batch, out=out, x=source, first=head, weight=weight, linear=optional_source(linear), batch=batch,
        P=plan, num_warps=plan.warps,
    )  # fmt: skip


def backward(
    grad: Tensor,
    outputs: list[Tensor],
    gradients: list[Any],
    x: Tensor | Lookup,
    first: Tensor | None,
    pair_weight: Tensor | None,
    linear: Lookup | None,
    options: PairwiseOptions,
) -> None:
    x_gradient, first_gradient, weight_gradient, linear_gradient = gradients
    grad, batch = batch_major(grad), grad.shape[0]
    source, spec, head, plan = _prepare(x, first, options, grad.dtype)
    if x_gradient is not None or first_gradient is not None:
        sink = spread_hot_rows(open_sink(x_gradient, batch), source, spec, batch)
        weight = None if pair_weight is None else pair_weight.contiguous()
        _backward(
            batch * cdiv(plan.size, plan.held * plan.tile), grad=grad, sink=sink, x=source,
            first_sink=open_sink(first_gradient, batch), first=head, weight=weight, batch=batch,
            GRAD_STRIDE=grad.stride(0), GRAD_PAIR_STRIDE=grad.stride(-1), P=plan, num_warps=plan.warps,
        )  # fmt: skip
        close_sink(sink, x_gradient)
    if weight_gradient is not None and plan.pairs:
        # Scaled by `grad`, float16 rows could overflow, so these products keep float32.
        wide = _prepare(x, first, options, sum_dtype(grad.dtype))[3] if grad.dtype == torch.float16 else plan
        samples = max(32 // plan.dims, 1)
        splits = max(min(cdiv(batch, 4 * samples), _PARTIAL_ELEMENTS // plan.pairs, 1024), 1)
        partials = grad.new_empty(plan.pairs, splits, dtype=sum_dtype(grad.dtype))
        programs = splits * cdiv(plan.size, plan.tile) ** 2
        _weight_backward(
            programs, partials=partials, grad=grad, x=source, batch=batch, splits=splits,
            GRAD_STRIDE=grad.stride(0), SAMPLES=samples, P=wide, num_warps=plan.warps,
        )  # fmt: skip
        sum_partials(partials, plan.pairs, weight_gradient)
    linear_term.backward(grad, linear_gradient, linear)
