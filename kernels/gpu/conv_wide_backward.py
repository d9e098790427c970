"""The gradients of `conv_wide`, on tensor cores: one kernel for the image's, and one for the parameters'.

Both take a chunk of the image's rows at a time. They unpool, in registers, the window of slopes that touches
the chunk: a tensor for each row, with zeros between the positions of a strided layer. A tap's operand is
`chunk` neighbours from that window, so all the taps share one unpooling.
"""

# Tuples of registers grow in compile-time loops, where mypy fixes their length.
# mypy: disable-error-code="assignment"

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfm.common.options import ConvOptions
from fastfm.kernels.gpu.conv_wide import SHARED_BYTES, Plan, chunk_for, layer_of, load_weights, locate, pack
from fastfm.kernels.gpu.gather import load_rows
from fastfm.kernels.gpu.launch import Kernel, block_size, cdiv, even_share
from fastfm.kernels.gpu.partials import sum_partials
from fastfm.kernels.gpu.scatter import Sink, close_sink, open_sink, send_rows, spread_hot_rows
from fastfm.kernels.gpu.selection import Unpooling, plan_unpooling, unpool
from fastfm.kernels.gpu.source import Source, image_source
from fastfm.kernels.gpu.tensor_cores import add_product, arithmetic, convolutions_allow_tf32, split
from fastfm.lookups.lookup import Lookup

# The least inner size of a product of slopes. Since they are joined and depend on bytes, Triton lays them
# out for `mma.sync` in runs of 32, and would count a shorter run twice.
_DEPTH = 32
_PARTIAL_ELEMENTS = 2**23
_LEAST_PLACES = 64  # that are worth a tile of partial sums
_BUSY_PROGRAMS = 792  # whole waves on 132 multiprocessors, whether each holds one, two or three


def _window(chunk: int, height: int, options: ConvOptions, together: int) -> Unpooling:
    """The slopes that reach a chunk of rows. The last tap's come first."""
    rows = range(options.top - (height - 1) * options.dilation, options.top + chunk)
    together = even_share(options.k, together)
    return plan_unpooling(options.k, tuple(rows), options.activation, tl.float32, options.stride, together)


@functools.cache
def _image_plan(shape: torch.Size, rows: int, options: ConvOptions, tf32: bool) -> tuple[Plan, Unpooling]:
    """`inner` counts filters and `columns` channels. Each thread unpools one or two columns at a time."""
    _, channels, height, _ = shape
    chunk, columns = chunk_for(rows), block_size(channels, 128 if tf32 else 64, 16)
    # As many taps' weights as fit beside a tile of slopes. Split ones would run out of registers.
    stages = min(height, (SHARED_BYTES // (4 * _DEPTH) - 128) // columns) if tf32 else 1
    plan = Plan(*arithmetic(torch.float32, tf32), chunk, 128 // chunk, _DEPTH, columns, 8, stages=stages)
    return plan, _window(chunk, height, options, 8)


@functools.cache
def _weight_plan(shape: torch.Size, options: ConvOptions, tf32: bool) -> tuple[Plan, Unpooling]:
    """`inner` counts channels and `columns` filters. Each thread unpools one or two columns at a time."""
    filters, channels, height, _ = shape
    # The sums take `height * columns / 2` registers. Split operands leave room for fewer places or columns.
    if tf32 and height <= 3 and channels > 64 and filters > 32:
        places, inner, columns, warps = 8, 128, 64, 8
    else:
        places, columns = (8, 16) if filters <= 16 or (height > 5 and not tf32) else (8 if tf32 else 4, 32)
        inner, warps = block_size(channels, 64, 16), 4
    plan = Plan(*arithmetic(torch.float32, tf32), 8, places, inner, columns, warps)
    return plan, _window(plan.chunk, height, options, 4)


@triton.jit
def _operand(window: tl.tuple, FIRST: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """`chunk` of the window's `[filters x places]` from `FIRST` on, as `[chunk x places, filters]`."""
    FILTERS: tl.constexpr = window[0].numel // P.places
    pieces = (window[FIRST],)
    for r in tl.static_range(1, P.chunk):
        pieces += (window[FIRST + r],)
    for _ in tl.static_range(3 if P.chunk == 8 else 4):
        joined = ()
        for i in tl.static_range(len(pieces) // 2):
            joined += (tl.join(pieces[i], pieces[i + len(pieces) // 2]),)
        pieces = joined
    return pieces[0].reshape(FILTERS, P.places, P.chunk).permute(2, 1, 0).reshape(P.chunk * P.places, FILTERS)


@Kernel
def _image_backward(
    sink: Sink,
    grad: tl.tensor,
    result: tl.tensor,
    positions: tl.tensor,
    x: Source,
    packed: tl.tensor,
    batch: tl.int64,
    L: tl.constexpr,
    P: tl.constexpr,
    U: tl.constexpr,
) -> None:
    """A tile `[chunk x places, channels]`, summed over filters and taps."""
    S: tl.constexpr = x.spec
    ACROSS: tl.constexpr = (S.partners + P.columns - 1) // P.columns
    CHUNKS: tl.constexpr = (S.fields + P.chunk - 1) // P.chunk
    DEPTHS: tl.constexpr = (L.filters + P.inner - 1) // P.inner
    # Places vary slowest, so that the programs in flight unpool the same columns.
    group = (tl.program_id(0) // (ACROSS * CHUNKS)).to(tl.int64)
    across, first = tl.program_id(0) % ACROSS, tl.program_id(0) // ACROSS % CHUNKS * P.chunk
    lane, sample, d = locate(group, P.inner, S.dim, P)
    total = tl.zeros((P.chunk * P.places, P.columns), P.total)
    for depth in range(DEPTHS):
        filter_ = lane + depth * P.inner
        at, live = (sample * L.filters + filter_) * U.k * S.dim + d, (sample < batch) & (filter_ < L.filters)
        tile, weights = (across * DEPTHS + depth) * L.height, ()
        for tap in tl.static_range(P.stages):  # together, to wait for memory once
            weights += (load_weights(packed, tile + tap, P),)
        window = unpool(grad, result, positions, at, S.dim, live, first, U)[0]
        for tap in tl.static_range(L.height):
            if tap >= P.stages:
                weights += (load_weights(packed, tile + tap, P),)
            slopes = _operand(window, (L.height - 1 - tap) * L.dilation, P)
            total = add_product(split(slopes, P), weights[tap], total, P)
    row, sample, d = locate(group, P.chunk, S.dim, P, P.vector)
    channel = across * P.columns + tl.arange(0, P.columns)[None, :]
    send_rows(sink, x, batch, sample[:, None], (row + first)[:, None], channel, d[:, None], total)


@Kernel
def _weight_backward(
    partials: tl.tensor,
    grad: tl.tensor,
    result: tl.tensor,
    positions: tl.tensor,
    x: Source,
    batch: tl.int64,
    splits: tl.int32,
    L: tl.constexpr,
    P: tl.constexpr,
    U: tl.constexpr,
) -> None:
    """A tile `[channels, filters]` for each tap, summed over a share of the places.

    `partials` is `[weights + biases, splits]`.
    """
    S: tl.constexpr = x.spec
    DOWN: tl.constexpr = (S.partners + P.inner - 1) // P.inner
    ACROSS: tl.constexpr = (L.filters + P.columns - 1) // P.columns
    # Tiles vary fastest, so that the programs in flight read the same samples.
    share = tl.program_id(0) // (DOWN * ACROSS)
    channel = tl.program_id(0) % DOWN * P.inner + tl.arange(0, P.inner)[:, None]
    left = tl.program_id(0) // DOWN % ACROSS * P.columns
    of_bias = tl.zeros((P.columns * P.places,), P.total)
    totals = ()
    for _ in tl.static_range(L.height):
        totals += (tl.zeros((P.inner, P.columns), P.total),)
    for step in range(tl.cdiv(tl.cdiv(batch * S.dim, P.places) - share, splits)):
        group = share.to(tl.int64) + step * splits
        lane, sample, d = locate(group, P.columns, S.dim, P)
        at = (sample * L.filters + left + lane) * U.k * S.dim + d
        live = (sample < batch) & (left + lane < L.filters)
        row, sample, d = locate(group, P.chunk, S.dim, P, P.vector)
        for first in range(0, max(S.fields, 1), P.chunk):
            image = load_rows(x, batch, sample[None, :], (row + first)[None, :], channel, d[None, :])
            window, whole = unpool(grad, result, positions, at, S.dim, live, first, U)
            of_bias += tl.where(first == 0, whole, 0.0)
            parts, updated = split(image, P), ()
            for tap in tl.static_range(L.height):
                slopes = _operand(window, (L.height - 1 - tap) * L.dilation, P)
                updated += (add_product(parts, split(slopes, P), totals[tap], P),)
            totals = updated
    filter_ = left + tl.arange(0, P.columns)
    taps = (filter_[None, :] * S.partners + channel) * L.height
    inside = (filter_[None, :] < L.filters) & (channel < S.partners)
    for tap in tl.static_range(L.height):
        tl.store(partials + (taps + tap) * splits + share, totals[tap], inside)
    tl.store(
        partials + (filter_ + L.filters * S.partners * L.height) * splits + share,
        tl.sum(of_bias.reshape(P.columns, P.places), 1),
        (filter_ < L.filters) & (tl.program_id(0) % DOWN == 0),
    )


def backward(
    grad: Tensor,
    outputs: list[Tensor],
    gradients: list[Any],
    x: Tensor | Lookup,
    weight: Tensor,
    options: ConvOptions,
) -> None:
    """Slopes are float32 whatever is stored, so the products are too."""
    x_gradient, weight_gradient, bias_gradient = gradients
    source, spec = image_source(x)
    batch, (filters, channels, _, _), tf32 = len(grad), weight.shape, convolutions_allow_tf32()
    shared: dict[str, Any] = dict(
        grad=grad, result=outputs[0], positions=outputs[1], x=source, batch=batch,
        L=layer_of(weight.shape, options),
    )  # fmt: skip
    if x_gradient is not None:
        plan, window = _image_plan(weight.shape, spec.fields, options, tf32)
        tiles = cdiv(spec.fields, plan.chunk) * cdiv(channels, plan.columns)
        sink = spread_hot_rows(open_sink(x_gradient, batch, partners_first=True), source, spec, batch)
        _image_backward(
            cdiv(batch * spec.dim, plan.places) * tiles, sink=sink,
            packed=pack(weight[..., 0].permute(1, 2, 0), plan), P=plan, U=window, num_warps=plan.warps,
            **shared,
        )  # fmt: skip
        close_sink(sink, x_gradient)
    if weight_gradient is not None or bias_gradient is not None:
        plan, window = _weight_plan(weight.shape, options, tf32)
        tiles, sums = cdiv(channels, plan.inner) * cdiv(filters, plan.columns), weight.numel() + filters
        worthwhile = cdiv(batch * spec.dim, _LEAST_PLACES)
        splits = max(min(worthwhile, _BUSY_PROGRAMS // tiles, _PARTIAL_ELEMENTS // sums), 1)
        partials = grad.new_empty(sums, splits, dtype=torch.float32)
        _weight_backward(
            tiles * splits, partials=partials, splits=splits, P=plan, U=window, num_warps=plan.warps, **shared
        )
        if splits > 1:
            return sum_partials(partials, weight.numel(), weight_gradient, bias_gradient)
        for gradient, whole in zip(gradients[1:], partials.split(weight.numel()), strict=True):
            if gradient is not None:
                gradient.copy_(whole.view_as(gradient))
