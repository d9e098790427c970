"""AFM: a sample's pairs pass in tiles through the attention network, and the softmax is streamed.

A score is `projection @ relu(z)`, so both products of the backward have relu's mask as one operand. It
is exact in bfloat16, which halves their cost.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import AFMOptions
from fastfm.kernels.gpu.gather import check_ids, load_rows
from fastfm.kernels.gpu.launch import Kernel, block_size
from fastfm.kernels.gpu.noise import noise_of
from fastfm.kernels.gpu.partials import sum_partials
from fastfm.kernels.gpu.scatter import NO_SINK, Sink, close_sink, open_sink, send_rows, spread_hot_rows
from fastfm.kernels.gpu.source import Source, Spec
from fastfm.kernels.gpu.tensor_cores import (
    Arithmetic,
    allows_tf32,
    arithmetic,
    as_part,
    multiply_parts,
    operand_source,
    split,
)
from fastfm.lookups.lookup import Lookup

_MAX_DIM = 256  # a tile holds whole rows
_NETWORK_ELEMENTS = 4096  # of `weight` that a program holds at once
_SCRATCH_ELEMENTS = 2**22
_BUSY_WARPS = 4096  # enough to fill a large GPU


@dataclass(frozen=True, eq=False)
class Plan(Arithmetic):
    fields: int
    dim: int
    width: int  # of the attention network
    threshold: int  # of dropout
    scale: float
    down: int  # a tile is `down` fields i by `across` fields j
    across: int
    dims: int
    units: int  # of the network at once
    warps: int


@functools.cache
def _plan(spec: Spec, width: int, options: AFMOptions, tf32: bool) -> Plan:
    dims = block_size(spec.dim, _MAX_DIM, 16)
    units = block_size(width, min(_NETWORK_ELEMENTS // dims // (2 if spec.double else 1), 64), 16)
    longest = max(dims, units)
    # Half precision too is multiplied as float32: a rounded z would flip relu's slope.
    products = arithmetic(torch.float64 if spec.double else torch.float32, tf32)
    across, warps = 8 if longest <= 32 else 4, min(longest // 16, 4)
    return Plan(
        *products,
        spec.fields,
        spec.dim,
        width,
        options.threshold,
        options.scale,
        4,
        across,
        dims,
        units,
        warps,
    )


@triton.jit
def _load_units(network: tl.tuple, first: tl.tensor, P: tl.constexpr) -> tuple:
    """Weights `[units, dims]`, biases and projections of the units from `first` on."""
    unit, d = first + tl.arange(0, P.units), tl.arange(0, P.dims)[None, :]
    known = unit < P.width
    weight = tl.load(network[0] + unit[:, None] * P.dim + d, known[:, None] & (d < P.dim), 0.0)
    bias, projection = tl.load(network[1] + unit, known, 0.0), tl.load(network[2] + unit, known, 0.0)
    return weight.to(P.total), bias.to(P.total), projection.to(P.total)


@triton.jit
def _attend(
    products: tl.tensor,
    network: tl.tuple,
    held: tl.tuple,
    own: tl.tensor,
    PULL: tl.constexpr,
    P: tl.constexpr,
) -> tuple:
    """For `products` `[pairs, dims]`: the scores, their slopes if `PULL`, and relu's mask at `own` units.

    `held` are those units, already loaded.
    """
    parts = split(products, P)
    scores = tl.zeros((products.shape[0],), P.total)
    slopes = tl.zeros(products.shape, P.total)
    own_mask = as_part(tl.zeros((products.shape[0], P.units), P.total), P)
    for first in range(0, P.width, P.units):
        weight, bias, projection = held if P.width <= P.units else _load_units(network, first, P)
        z = multiply_parts(parts, split(tl.trans(weight), P), P) + bias[None, :]
        scores += tl.sum(tl.maximum(z, 0.0, tl.PropagateNan.ALL) * projection[None, :], 1)
        mask = as_part(tl.where(z > 0, 1.0, 0.0), P)
        own_mask = mask if P.width <= P.units else tl.where(first == own, mask, own_mask)
        if PULL:
            slopes += multiply_parts((mask,), split(weight * projection[:, None], P), P)
    return scores, slopes, own_mask


@triton.jit
def _pairs(top: tl.tensor, left: tl.tensor, seeds: tl.tensor, sample: tl.tensor, P: tl.constexpr) -> tuple:
    """Which places of a tile are pairs i < j, and dropout's factor for each."""
    place = tl.arange(0, P.down * P.across)
    i, j = top + place // P.across, left + place % P.across
    factor = tl.full(place.shape, 1.0, P.total)
    if seeds is not None:
        number = (i * (2 * P.fields - 3 - i) >> 1) + j - 1
        kept = noise_of(number, tl.load(seeds + sample)) >= P.threshold
        factor = tl.where(kept, tl.full(place.shape, P.scale, P.total), 0.0)
    return (i < j) & (j < P.fields), factor


@triton.jit
def _fields(
    x: Source, batch: tl.tensor, sample: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    return load_rows(x, batch, sample, first + tl.arange(0, COUNT)[:, None], 0, tl.arange(0, P.dims)[None, :])


@Kernel
def _forward(
    out: tl.tensor,
    saved: tl.tensor,
    x: Source,
    weight: tl.tensor,
    bias: tl.tensor,
    projection: tl.tensor,
    seeds: tl.tensor,
    batch: tl.int64,
    P: tl.constexpr,
) -> None:
    PAIRS: tl.constexpr = P.down * P.across
    sample, network = tl.program_id(0).to(tl.int64), (weight, bias, projection)
    held = _load_units(network, 0, P)
    # Sums relative to the largest score so far, kept for each place of the tile until the end.
    peak = tl.full((), float("-inf"), P.total)
    totals, pooled = tl.zeros((PAIRS,), P.total), tl.zeros((PAIRS, P.dims), P.total)
    for top in range(0, P.fields - 1, P.down):
        a = _fields(x, batch, sample, top, P.down, P)
        for left in range(top + 1, P.fields, P.across):
            b = _fields(x, batch, sample, left, P.across, P)
            products = (a[:, None, :] * b[None, :, :]).reshape(PAIRS, P.dims)
            listed, factor = _pairs(top, left, seeds, sample, P)
            scores = tl.where(listed, _attend(products, network, held, 0, False, P)[0], float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 0))
            shares, shrink = tl.exp(scores - higher), tl.exp(peak - higher)
            totals = totals * shrink + shares
            pooled = pooled * shrink + (shares * factor)[:, None] * products
            peak = higher
    total = tl.sum(totals, 0) if P.fields > 1 else tl.full((), 1.0, P.total)
    d, result = tl.arange(0, P.dims), tl.sum(pooled, 0) / total
    tl.store(out + sample * P.dim + d, result, d < P.dim)
    if saved is not None:
        at = saved + sample * (P.dim + 2)
        tl.store(at + d, result, d < P.dim)
        tl.store(at + P.dim, peak)
        tl.store(at + P.dim + 1, total)
    check_ids(x, batch, 1, 32 * P.warps)


@Kernel
def _backward(
    sink: Sink,
    pending: tl.tensor,
    partials: tl.tensor,
    projection_partials: tl.tensor,
    grad: Source,
    saved: tl.tensor,
    x: Source,
    weight: tl.tensor,
    bias: tl.tensor,
    projection: tl.tensor,
    seeds: tl.tensor,
    batch: tl.int64,
    own: tl.int32,
    P: tl.constexpr,
) -> None:
    """A program takes a share of the batch, and sums the gradients of the network's units from `own` on.

    `pending` is `[programs, F, dims]`: what each field has got as j, until its turn as i.
    `partials` is `[weights + biases, programs]`, and `projection_partials` `[A, programs]`.
    """
    PAIRS: tl.constexpr = P.down * P.across
    SENDS: tl.constexpr = sink.mode != "none"
    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    network, d = (weight, bias, projection), tl.arange(0, P.dims)[None, :]
    held = _load_units(network, own, P)
    # The gradients of weight and bias, but for the factor `projection`.
    by_weight, by_bias = tl.zeros((P.units, P.dims), P.total), tl.zeros((PAIRS, P.units), P.total)
    for turn in range(tl.cdiv(batch - program, programs)):
        sample = program + turn * programs
        upstream = _fields(grad, batch, sample, 0, 1, P)
        at = saved + sample * (P.dim + 2)
        result = tl.load(at + d, d < P.dim, 0.0)
        peak, inverse = tl.load(at + P.dim), 1 / tl.load(at + P.dim + 1)
        for top in range(0, P.fields, P.down):
            a = _fields(x, batch, sample, top, P.down, P)
            to_a = tl.zeros((P.down, P.across, P.dims), P.total)
            for left in range(top + 1, P.fields, P.across):
                b = _fields(x, batch, sample, left, P.across, P)
                products = (a[:, None, :] * b[None, :, :]).reshape(PAIRS, P.dims)
                listed, factor = _pairs(top, left, seeds, sample, P)
                scores, slopes, mask = _attend(products, network, held, own, SENDS, P)
                shares = tl.exp(tl.where(listed, scores - peak, float("-inf"))) * inverse
                to_scores = (shares * tl.sum(upstream * (factor[:, None] * products - result), 1))[:, None]
                if partials is not None:
                    by_weight += multiply_parts((tl.trans(mask),), split(to_scores * products, P), P)
                    by_bias += to_scores * mask.to(P.total)
                if SENDS:
                    to_products = to_scores * slopes + (shares * factor)[:, None] * upstream
                    to_products = to_products.reshape(P.down, P.across, P.dims)
                    to_a += to_products * b[None, :, :]
                    j = left + tl.arange(0, P.across)[:, None]
                    place = pending + (program * P.fields + j) * P.dims + d
                    to_b = tl.load(place, (j < P.fields) & (top > 0), 0.0)
                    if P.warps > 1:
                        tl.debug_barrier()  # several warps may read what one writes
                    tl.store(place, to_b + tl.sum(to_products * a[:, None, :], 0), j < P.fields)
            if SENDS:
                tl.debug_barrier()
                i = top + tl.arange(0, P.down)[:, None]
                rows = tl.load(pending + (program * P.fields + i) * P.dims + d, (i > 0) & (i < P.fields), 0.0)
                send_rows(sink, x, batch, sample, i, 0, d, rows + tl.sum(to_a, 1))
                tl.debug_barrier()
    if partials is not None:
        weights, biases, projections = held
        unit, per_unit = own + tl.arange(0, P.units), tl.sum(by_bias, 0)
        known, rows = unit < P.width, unit[:, None] * P.dim + d
        tl.store(
            partials + rows * programs + program,
            by_weight * projections[:, None],
            known[:, None] & (d < P.dim),
        )
        tl.store(partials + (unit + P.width * P.dim) * programs + program, per_unit * projections, known)
        # relu(z) is the mask times z, which is linear in weight and bias.
        by_projection = tl.sum(by_weight * weights, 1) + per_unit * biases
        tl.store(projection_partials + unit * programs + program, by_projection, known)


def declines(x: Tensor | Lookup, *others: Any) -> str | None:
    widest = _MAX_DIM // 2 if x.dtype == torch.float64 else _MAX_DIM  # within 64 KiB of shared memory
    return f"afm's rows are wider than {widest}" if x.shape[2] > widest else None


def _prepare(x: Tensor | Lookup, tensors: tuple[Any, ...], options: AFMOptions) -> tuple[dict, Spec, Plan]:
    """The inputs that both kernels take, x's spec, and their plan."""
    source, spec = operand_source(x)
    weight, bias, projection, seeds = (None if each is None else each.contiguous() for each in tensors)
    inputs = {"x": source, "weight": weight, "bias": bias, "projection": projection, "seeds": seeds}
    return inputs, spec, _plan(spec, tensors[0].shape[0], options, allows_tf32())


def forward(
    outputs: list[Tensor],
    x: Tensor | Lookup,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor,
    seeds: Tensor | None,
    options: AFMOptions,
) -> None:
    out, saved = outputs if len(outputs) == 2 else (outputs[0], None)
    inputs, _, plan = _prepare(x, (weight, bias, projection, seeds), options)
    _forward(len(out), out=out, saved=saved, **inputs, batch=len(out), P=plan, num_warps=plan.warps)


def backward(
    grad: Tensor,
    outputs: list[Tensor],
    gradients: list[Any],
    x: Tensor | Lookup,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor,
    seeds: Tensor | None,
    options: AFMOptions,
) -> None:
    x_gradient, weight_gradient, bias_gradient, projection_gradient, _ = gradients
    inputs, spec, plan = _prepare(x, (weight, bias, projection, seeds), options)
    batch, real, rows = grad.shape[0], sum_dtype(x.dtype), weight.numel() + plan.width
    fitting = _SCRATCH_ELEMENTS // (rows + plan.fields * plan.dims)
    programs = min(batch, _BUSY_WARPS // plan.warps, max(fitting, 128))
    trains = any(each is not None for each in gradients[1:])
    partials = grad.new_empty(rows, programs, dtype=real) if trains else None
    projection_partials = grad.new_empty(plan.width, programs, dtype=real) if trains else None
    pending = None if x_gradient is None else grad.new_empty(programs, plan.fields, plan.dims, dtype=real)
    sink = spread_hot_rows(open_sink(x_gradient, batch), inputs["x"], spec, batch)
    upstream = operand_source(grad[:, None])[0]
    for own in range(0, plan.width if trains else 1, plan.units):
        _backward(
            programs, sink=NO_SINK if own else sink, pending=pending, partials=partials,
            projection_partials=projection_partials, grad=upstream, saved=outputs[1], **inputs, batch=batch,
            own=own, P=plan, num_warps=plan.warps,
        )  # fmt: skip
    close_sink(sink, x_gradient)
    if partials is not None and projection_partials is not None:
        sum_partials(partials, weight.numel(), weight_gradient, bias_gradient)
        sum_partials(projection_partials, plan.width, projection_gradient)
