"""`conv_topk` on few channels: everything from gather to activation in registers, a column per thread."""

# Tuples of registers grow in compile-time loops, where mypy fixes their length.
# mypy: disable-error-code="assignment"

import functools
from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import ConvOptions
from fastfm.kernels.gpu.gather import check_ids, load_rows
from fastfm.kernels.gpu.launch import Kernel, cdiv, even_share
from fastfm.kernels.gpu.partials import sum_partials
from fastfm.kernels.gpu.registers import locate_stack, stack, sum_each, unstack
from fastfm.kernels.gpu.scatter import Sink, close_sink, open_sink, send_rows, spread_hot_rows
from fastfm.kernels.gpu.selection import (
    Selection,
    Unpooling,
    nothing_selected,
    offer,
    plan_selection,
    plan_unpooling,
    store_selected,
    unpool,
)
from fastfm.kernels.gpu.source import Source, Spec, image_source
from fastfm.kernels.gpu.unpooling import suits_look_up, unpool_by_look_up
from fastfm.lookups.lookup import Lookup

_FORWARD_BLOCK = 128
_BACKWARD_BLOCK = 128  # several warps on AMD too, as `registers.look_up` needs
_BACKWARD_ROWS = 20
_REGISTERS = 168  # so that three blocks share a multiprocessor
_TAPS = 15  # with the bias, as many sums as are worth trading between threads at once
_WHOLE_COLUMN = 40  # rows worth holding at once, since each chunk unpools all k entries


@dataclass(frozen=True, eq=False)
class Window:
    """How a chunk of rows on one side of the convolution touches the other side.

    `offsets` are the rows touched there, each held once in a register. `taps[t][r]` is the place in
    `offsets` that tap t links with row r of the chunk, or -1 where there is none.
    """

    filters: int
    height: int
    stride: int
    length: int
    chunk: int
    offsets: tuple[int, ...]
    taps: tuple[tuple[int, ...], ...]
    channels: int = 1  # whose chunks a thread holds at once
    groups: tuple[tuple[int, int], ...] = ()  # start and stop of the held rows that move as one tile


def _window(filters: int, options: ConvOptions, chunk: int, links: list[list[int | None]]) -> Window:
    offsets = sorted({offset for tap in links for offset in tap if offset is not None})
    taps = tuple(tuple(-1 if offset is None else offsets.index(offset) for offset in tap) for tap in links)
    return Window(filters, len(links), options.stride, options.length, chunk, tuple(offsets), taps)


@functools.cache
def _forward_plan(filters: int, height: int, spec: Spec, options: ConvOptions) -> tuple[Window, Selection]:
    """A chunk of outputs, and the inputs that it reads."""
    load_cost = 4 if spec.has_bags else 2 if height > 8 else 1
    selection = plan_selection(options.k, options.length, options.by_position, spec.double, load_cost)
    links: list[list[int | None]] = [
        [r * options.stride + t * options.dilation - options.top for r in range(selection.chunk)]
        for t in range(height)
    ]
    return _window(filters, options, selection.chunk, links), selection


def _groups(rows: int) -> tuple[tuple[int, int], ...]:
    """A power of two of rows, and the rest. No more, since each tile costs barriers and compile time."""
    head = 1 << (rows.bit_length() - 1)
    return ((0, head),) if head == rows else ((0, head), (head, rows))


@functools.cache
def _backward_plan(
    filters: int, height: int, spec: Spec, options: ConvOptions
) -> tuple[Window, Unpooling, int | None]:
    """A chunk of inputs, the outputs that read it, and a budget of registers."""
    stride, rows = options.stride, max(spec.fields, 1)
    cost = 2 if spec.double or spec.has_bags or height > 8 else 1
    whole = rows <= (_WHOLE_COLUMN if cost == 1 else _BACKWARD_ROWS // cost)
    chunk = rows if whole else cdiv(even_share(rows, _BACKWARD_ROWS // cost), stride) * stride

    def link(at: int) -> int | None:
        return None if at % stride or (whole and not 0 <= at // stride < options.length) else at // stride

    links = [[link(r + options.top - t * options.dilation) for r in range(chunk)] for t in range(height)]
    # Channels that share a thread share its unpooling.
    most = max(min(_WHOLE_COLUMN // cost // chunk, _TAPS // height), 1)
    channels = max(count for count in range(1, most + 1) if spec.partners % count == 0)
    window = replace(
        _window(filters, options, chunk, links), channels=channels, groups=_groups(channels * chunk)
    )
    total = tl.float64 if spec.double else tl.float32
    # Left alone, a long column takes more. Beyond these limits it needs more, and would spill.
    fits = 32 < len(window.offsets) <= chunk and height <= 6 and options.k <= 20 and spec.dim % 16 == 0
    unpooling = plan_unpooling(options.k, window.offsets, options.activation, total)
    return window, unpooling, _REGISTERS if fits else None


@Kernel
def _forward(
    out: tl.tensor,
    positions: tl.tensor,
    x: Source,
    weight: tl.tensor,
    bias: tl.tensor,
    batch: tl.int64,
    ACTIVATION: tl.constexpr,
    W: tl.constexpr,
    T: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    S: tl.constexpr = x.spec
    FLOAT: tl.constexpr = tl.float64 if S.double else tl.float32
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sample, within = index // (W.filters * S.dim), (index % (W.filters * S.dim)).to(tl.int32)
    filter_, d = within // S.dim, within % S.dim
    start = tl.zeros((BLOCK,), FLOAT) if bias is None else tl.load(bias + filter_).to(FLOAT)
    keys, ties = nothing_selected(BLOCK, T)
    for first in range(0, W.length, W.chunk):
        sums = ()
        for _ in tl.static_range(W.chunk):
            sums += (start,)
        for channel in range(S.partners):
            window = ()
            for i in tl.static_range(len(W.offsets)):
                window += (load_rows(x, batch, sample, first * W.stride + W.offsets[i], channel, d),)
            for t in tl.static_range(W.height):
                factor = tl.load(weight + (filter_ * S.partners + channel) * W.height + t).to(FLOAT)
                updated = ()
                for r in tl.static_range(W.chunk):
                    updated += (sums[r] + factor * window[W.taps[t][r]],)
                sums = updated
        keys, ties = offer(keys, ties, sums, first, W.length, T)
    at = (sample * W.filters + filter_) * T.k * S.dim + d
    store_selected(out, positions, at, S.dim, sample < batch, keys, ties, None, ACTIVATION, T)
    check_ids(x, batch, BLOCK // (W.filters * S.dim) + 1, BLOCK)


@triton.jit
def _locate_group(
    block: tl.tensor,
    first: tl.tensor,
    first_channel: tl.tensor,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    W: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple:
    """The sample, field, channel and d of each element in one of `W.groups`."""
    sample, row, d = locate_stack(block, W.groups[GROUP][1] - W.groups[GROUP][0], DIM, BLOCK)
    row += W.groups[GROUP][0]
    channel = first_channel if W.channels == 1 else first_channel + row // W.chunk
    within = row if W.channels == 1 else row % W.chunk
    return sample, tl.where(row < W.channels * W.chunk, first + within, -1), channel, d


@triton.jit
def _add_input_gradient(sums: tl.tuple, slopes: tl.tuple, weight: tl.tensor, W: tl.constexpr) -> tuple:
    """`sums` `[channels, chunk]`, plus what passes back through one filter's `[channels, height]`."""
    updated = ()
    for c in tl.static_range(W.channels):
        factors = ()
        for t in tl.static_range(W.height):
            factors += (tl.load(weight + (c * W.height + t)).to(sums[0].dtype),)
        for r in tl.static_range(W.chunk):
            row = sums[c * W.chunk + r]
            for t in tl.static_range(W.height):
                if W.taps[t][r] >= 0:
                    row += factors[t] * slopes[W.taps[t][r]]
            updated += (row,)
    return updated


@triton.jit
def _tap_gradients(inputs: tl.tuple, slopes: tl.tuple, W: tl.constexpr) -> tuple:
    """Each thread's share of one filter's gradient, `[channels, height]`."""
    products = ()
    for c in tl.static_range(W.channels):
        for t in tl.static_range(W.height):
            product = tl.zeros(inputs[0].shape, inputs[0].dtype)
            for r in tl.static_range(W.chunk):
                if W.taps[t][r] >= 0:
                    product += inputs[c * W.chunk + r] * slopes[W.taps[t][r]]
            products += (product,)
    return products


@Kernel
def _backward(
    sink: Sink,
    partials: tl.tensor,
    grad: tl.tensor,
    result: tl.tensor,
    positions: tl.tensor,
    x: Source,
    weight: tl.tensor,
    batch: tl.int64,
    W: tl.constexpr,
    U: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A thread holds a chunk of `W.channels` input columns. `partials` is `[weights + biases, parts]`."""
    S: tl.constexpr = x.spec
    CHUNKS: tl.constexpr = max((S.fields + W.chunk - 1) // W.chunk, 1)
    SHARES: tl.constexpr = S.partners // W.channels
    TAPS: tl.constexpr = W.channels * W.height
    STRIDE: tl.constexpr = W.filters * U.k * S.dim
    part, first_channel = tl.program_id(0) // SHARES, tl.program_id(0) % SHARES * W.channels
    parts = (tl.num_programs(0) // SHARES).to(tl.int64)
    block, first = (part // CHUNKS).to(tl.int64), part % CHUNKS * W.chunk
    zero, inputs, sums = tl.zeros((BLOCK,), U.total), (), ()
    if partials is not None:
        for g in tl.static_range(len(W.groups)):
            sample, field, channel, d = _locate_group(block, first, first_channel, g, S.dim, W, BLOCK)
            inputs += unstack(load_rows(x, batch, sample, field, channel, d).reshape(d.numel), BLOCK)
    for _ in tl.static_range(W.channels * W.chunk):
        sums += (zero,)
    for filter_ in range(W.filters):
        entries, top = tl.cast(filter_, tl.int64) * U.k * S.dim, first // W.stride
        if suits_look_up(U.k, U.rows):
            slopes, total = unpool_by_look_up(
                grad, result, positions, entries, STRIDE, batch, block, top, S.dim, U, BLOCK
            )
        else:
            column = block * BLOCK + tl.arange(0, BLOCK)
            at = entries + column // S.dim * STRIDE + column % S.dim
            slopes, total = unpool(grad, result, positions, at, S.dim, column < batch * S.dim, top, U)
        taps = (filter_ * S.partners + first_channel) * W.height
        sums = _add_input_gradient(sums, slopes, weight + taps, W)
        if partials is not None:
            products = _tap_gradients(inputs, slopes, W)
            products += (tl.where(first == 0, total, 0.0),)  # the bias's, from one chunk and one channel
            totals = sum_each(products)
            place = tl.arange(0, totals.numel)
            row = tl.where(place < TAPS, place + taps, filter_ + W.filters * S.partners * W.height)
            tl.store(partials + row * parts + part, totals, place < (first_channel == 0).to(tl.int32) + TAPS)
    if sink.mode != "none":
        for g in tl.static_range(len(W.groups)):
            sample, field, channel, d = _locate_group(block, first, first_channel, g, S.dim, W, BLOCK)
            group = stack(sums[W.groups[g][0] : W.groups[g][1]])
            send_rows(sink, x, batch, sample, field, channel, d, group.reshape(d.shape))


def forward(
    outputs: list[Tensor],
    x: Tensor | Lookup,
    weight: Tensor,
    bias: Tensor | None,
    options: ConvOptions,
) -> None:
    source, spec = image_source(x)
    out, positions = outputs if len(outputs) == 2 else (outputs[0], None)
    batch, (filters, _, height, _) = out.shape[0], weight.shape
    window, selection = _forward_plan(filters, height, spec, options)
    _forward(
        cdiv(batch * filters * spec.dim, _FORWARD_BLOCK), out=out, positions=positions, x=source,
        weight=weight.contiguous(), bias=None if bias is None else bias.contiguous(), batch=batch,
        ACTIVATION=options.activation, W=window, T=selection, BLOCK=_FORWARD_BLOCK,
        num_warps=_FORWARD_BLOCK // 32,
    )  # fmt: skip


def backward(
    grad: Tensor,
    result: Tensor | None,
    positions: Tensor,
    gradients: list[Any],
    x: Tensor | Lookup,
    weight: Tensor,
    options: ConvOptions,
) -> None:
    x_gradient, weight_gradient, bias_gradient = gradients
    source, spec = image_source(x)
    batch, (filters, channels, height, _) = grad.shape[0], weight.shape
    window, unpooling, registers = _backward_plan(filters, height, spec, options)
    parts = cdiv(batch * spec.dim, _BACKWARD_BLOCK) * max(cdiv(spec.fields, window.chunk), 1)
    partials = None
    if weight_gradient is not None or bias_gradient is not None:
        partials = grad.new_empty(weight.numel() + filters, parts, dtype=sum_dtype(x.dtype))
    sink = spread_hot_rows(open_sink(x_gradient, batch, partners_first=True), source, spec, batch)
    _backward(
        parts * channels // window.channels, sink=sink, partials=partials, grad=grad, result=result,
        positions=positions, x=source, weight=weight.contiguous(), batch=batch, W=window, U=unpooling,
        BLOCK=_BACKWARD_BLOCK, num_warps=_BACKWARD_BLOCK // 32, registers=registers,
    )  # fmt: skip
    close_sink(sink, x_gradient)
    if partials is not None:
        sum_partials(partials, weight.numel(), weight_gradient, bias_gradient)
