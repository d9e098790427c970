"""CIN, as matrix products whose rows are the places (sample, d).

The result is the sum over f of `x[f] * (hidden @ weight[f])`. Scaling after the product leaves operands
that are split once and not at every step. The gradient of `hidden` is the same sum with `grad` in its place
and the weight transposed, and those products, dotted with `hidden`, are the gradient of x.
"""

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
from fastfm.kernels.gpu import dense
from fastfm.kernels.gpu.gather import load_rows
from fastfm.kernels.gpu.launch import Kernel, block_size, cdiv
from fastfm.kernels.gpu.partials import sum_partials
from fastfm.kernels.gpu.source import NO_SOURCE, Source
from fastfm.kernels.gpu.tensor_cores import (
    Arithmetic,
    allows_tf32,
    arithmetic,
    multiply_parts,
    operand_source,
    split,
)
from fastfm.kernels.gpu.weight_tiles import pack
from fastfm.lookups.lookup import Lookup

_WEIGHT_BYTES = 8192  # of a tile: two in flight and the other operand then fit any GPU's shared memory
_MAX_PAIRS = 2**23  # F * H, so that offsets within a tile of the weight's gradient fit 32 bits
_PARTIAL_ELEMENTS = 2**22
_LEAST_PLACES = 512  # that are worth a tile of partial sums
_BUSY_PROGRAMS = 528  # enough to fill a large GPU


@dataclass(frozen=True, eq=False)
class Plan(Arithmetic):
    """A product of `[rows, inner]` and `[inner, columns]` tiles."""

    rows: int
    inner: int
    columns: int
    warps: int


@functools.cache
def _plan(inner: int, columns: int, widest: int, dtype: torch.dtype, tf32: bool) -> Plan:
    double = dtype == torch.float64
    tile_columns = block_size(columns, 32 if double else widest, 16)
    depth = block_size(inner, min(_WEIGHT_BYTES // max(tile_columns, 64) // dtype.itemsize, 64), 16)
    while depth > 16 and -inner % depth >= max(inner // 4, 16):  # padding would be a large share of the work
        depth //= 2
    rows = 64 if double else 128
    return Plan(*arithmetic(dtype, tf32), rows, depth, tile_columns, rows // 16)


@triton.jit
def _places(first: tl.tensor, COUNT: tl.constexpr, DIM: tl.constexpr) -> tuple:
    """The sample and d of `COUNT` places from a multiple of `COUNT` on, with one 64-bit division."""
    RUN: tl.constexpr = min(DIM & -DIM, COUNT)  # spelled out as a factor, or the loads are scalar
    local = (first % DIM).to(tl.int32) // RUN * RUN + tl.arange(0, COUNT)
    return first // DIM + local // DIM, local % DIM


@Kernel
def _contract(
    out: tl.tensor,
    dots: tl.tensor,
    x: Source,
    operand: Source,
    other: Source,
    packed: tl.tensor,
    bias: tl.tensor,
    batch: tl.int64,
    COLUMNS: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """With `T[f] = operand @ weight[f]`, `out` sums `x[f] * T[f]`, and `dots[f]` gains `T[f] . other`.

    `out` is `[B, COLUMNS, D]` and `dots` `[B, F, D]`. Either may be None.
    """
    S: tl.constexpr = x.spec
    TILE: tl.constexpr = P.inner * P.columns
    INNER: tl.constexpr = operand.spec.fields
    sample, d = _places(tl.program_id(0).to(tl.int64) * P.rows, P.rows, S.dim)
    within = tl.arange(0, P.inner)[:, None] + tl.arange(0, P.columns)[None, :] * P.inner
    tile = tl.zeros((), tl.int64)
    for left in range(0, COLUMNS, P.columns):
        column = left + tl.arange(0, P.columns)[None, :]
        total = tl.zeros((P.rows, P.columns), P.total)
        if dots is not None:
            partner = load_rows(other, batch, sample[:, None], column, 0, d[:, None])
        for top in range(0, INNER, P.inner):
            k = top + tl.arange(0, P.inner)[None, :]
            parts = split(load_rows(operand, batch, sample[:, None], k, 0, d[:, None]), P)
            for field in tl.range(S.fields, num_stages=2):
                weights = ()
                for part in tl.static_range(P.parts):
                    weights += (tl.load(packed + ((tile + field) * P.parts + part) * TILE + within),)
                if out is not None:
                    factor = load_rows(x, batch, sample, field, 0, d)
                product = multiply_parts(parts, weights, P)
                if out is not None:
                    total += factor[:, None] * product
                if dots is not None:
                    # One thread makes all the additions to an element, so their order is fixed.
                    at = dots + (sample * S.fields + field) * S.dim + d
                    tl.atomic_add(at, tl.sum(product * partner, 1), sample < batch, sem="relaxed")
            tile += S.fields
        if bias is not None:
            total += tl.load(bias + column, column < COLUMNS, 0.0).to(P.total)
        if out is not None:
            inside = (sample[:, None] < batch) & (column < COLUMNS)
            tl.store(out + (sample[:, None] * COLUMNS + column) * S.dim + d[:, None], total, inside)


@Kernel
def _weight_backward(
    weight_sums: tl.tensor,
    bias_sums: tl.tensor,
    grad: Source,
    x: Source,
    hidden: Source,
    batch: tl.int64,
    splits: tl.int32,
    P: tl.constexpr,
) -> None:
    """A tile of `(x[f] * hidden[h]) @ grad`, over a share of the places. A last row of ones is for the bias.

    The sums are `[O, F, H, splits]` and `[O, splits]`. Either may be None.
    """
    S: tl.constexpr = x.spec
    WIDTH: tl.constexpr = hidden.spec.fields
    OUTPUTS: tl.constexpr = grad.spec.fields
    PAIRS: tl.constexpr = S.fields * WIDTH
    DOWN: tl.constexpr = PAIRS // P.rows + 1
    ACROSS: tl.constexpr = (OUTPUTS + P.columns - 1) // P.columns
    # Tiles vary fastest, so that the programs in flight read the same samples.
    share = (tl.program_id(0) // (DOWN * ACROSS)).to(tl.int64)
    pair = tl.program_id(0) % DOWN * P.rows + tl.arange(0, P.rows)[:, None]
    left, lane = tl.program_id(0) // DOWN % ACROSS * P.columns, tl.arange(0, P.columns)[None, :]
    output = left + lane
    field, h = pair // max(WIDTH, 1), pair % max(WIDTH, 1)
    total = tl.zeros((P.rows, P.columns), P.total)
    for step in tl.range(tl.cdiv(tl.cdiv(batch * S.dim, P.inner) - share, splits), num_stages=2):
        sample, d = _places((share + step * splits) * P.inner, P.inner, S.dim)
        products = load_rows(x, batch, sample[None, :], field, 0, d[None, :])
        products *= load_rows(hidden, batch, sample[None, :], h, 0, d[None, :])
        upstream = load_rows(grad, batch, sample[:, None], output, 0, d[:, None])
        total += multiply_parts(split(tl.where(pair < PAIRS, products, 1.0), P), split(upstream, P), P)
    if bias_sums is not None:
        sums = tl.sum(tl.where(pair == PAIRS, total, 0.0), 0, keep_dims=True)
        last = tl.program_id(0) % DOWN == DOWN - 1
        tl.store(bias_sums + output.to(tl.int64) * splits + share, sums, last & (output < OUTPUTS))
    if weight_sums is not None:
        # Offsets within the tile have 32 bits, or they would not fit the registers.
        corner = weight_sums + left.to(tl.int64) * PAIRS * splits + share
        tl.store(
            corner + (pair * splits + lane * (splits * PAIRS)), total, (pair < PAIRS) & (output < OUTPUTS)
        )


def _packed(weight: Tensor, dtype: torch.dtype, widest: int) -> tuple[Tensor, Plan]:
    """`weight` `[columns, F, inner]` as `_contract` takes it, with the plan for both."""
    columns, _, inner = weight.shape
    plan = _plan(inner, columns, widest, dtype, allows_tf32())
    return pack(weight, plan), plan


def _sources(x: Tensor | Lookup, hidden: Tensor | None) -> tuple[Source, Source]:
    """Every tile of the weight reads x again, so a lookup is first gathered, pooled and checked."""
    if isinstance(x, Lookup):
        rows = torch.empty(x.shape, dtype=sum_dtype(x.dtype), device=x.device)
        dense.forward([rows], x)
        x = rows
    source = operand_source(x)[0]
    return source, source if hidden is None else operand_source(hidden)[0]


def _weight_gradients(
    weight_gradient: Tensor | None,
    bias_gradient: Tensor | None,
    grad: Tensor,
    sources: tuple,
    shape: torch.Size,
) -> None:
    (batch, outputs, dim), real, weights = grad.shape, sum_dtype(grad.dtype), shape.numel()
    # A product of two float16 numbers could overflow, so those keep float32.
    plan = _plan(32, outputs, 128, real if grad.dtype == torch.float16 else grad.dtype, allows_tf32())
    tiles = (shape[1] * shape[2] // plan.rows + 1) * cdiv(outputs, plan.columns)
    most = min(_BUSY_PROGRAMS // tiles, _PARTIAL_ELEMENTS // (weights + outputs))
    splits = max(min(cdiv(batch * dim, _LEAST_PLACES), most), 1)
    upstream, x, hidden = sources
    gradients = sums = [weight_gradient, bias_gradient]
    if splits > 1:
        sums = [None if each is None else grad.new_empty(each.numel(), splits, dtype=real) for each in sums]
    _weight_backward(
        tiles * splits, weight_sums=sums[0], bias_sums=sums[1], grad=upstream, x=x, hidden=hidden,
        batch=batch, splits=splits, P=plan, num_warps=plan.warps,
    )  # fmt: skip
    for partials, gradient in zip(sums, gradients, strict=True):
        if partials is not None and splits > 1:
            sum_partials(partials, len(partials), gradient)


def declines(x: Tensor | Lookup, hidden: Tensor | None, weight: Tensor, *others: Any) -> str | None:
    return f"cin's F * H is above {_MAX_PAIRS}" if weight.shape[1] * weight.shape[2] > _MAX_PAIRS else None


def forward(
    outputs: list[Tensor],
    x: Tensor | Lookup,
    hidden: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    options: tuple,
) -> None:
    out = outputs[0]
    batch, columns, dim = out.shape
    packed, plan = _packed(weight, out.dtype, 128)
    source, operand = _sources(x, hidden)
    _contract(
        cdiv(batch * dim, plan.rows), out=out, dots=None, x=source, operand=operand, other=NO_SOURCE,
        packed=packed, bias=None if bias is None else bias.contiguous(), batch=batch, COLUMNS=columns, P=plan,
        num_warps=plan.warps,
    )  # fmt: skip


def backward(
    grad: Tensor,
    outputs: list[Tensor],
    gradients: list[Any],
    x: Tensor | Lookup,
    hidden: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    options: tuple,
) -> None:
    x_gradient, hidden_gradient, weight_gradient, bias_gradient = gradients
    (batch, _, dim), real = grad.shape, sum_dtype(grad.dtype)
    upstream, (source, other) = operand_source(grad)[0], _sources(x, hidden)
    if x_gradient is not None or hidden_gradient is not None:
        rows = None if x_gradient is None else grad.new_zeros(x.shape, dtype=real)
        out = grad.new_empty(x.shape, dtype=real) if hidden is None else hidden_gradient
        # Narrower tiles than the forward's leave registers for those of `hidden`.
        packed, plan = _packed(weight.permute(2, 1, 0), grad.dtype, 64)
        _contract(
            cdiv(batch * dim, plan.rows), out=out, dots=rows, x=source, operand=upstream, other=other,
            packed=packed, bias=None, batch=batch, COLUMNS=weight.shape[2], P=plan, num_warps=plan.warps,
        )  # fmt: skip
        if rows is not None:
            dense.scatter(rows.add_(out) if hidden is None else rows, x_gradient, x)
    if weight_gradient is not None or bias_gradient is not None:
        _weight_gradients(weight_gradient, bias_gradient, grad, (upstream, source, other), weight.shape)
