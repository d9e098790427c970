"""`conv_topk` on few channels: one sample's gather, convolution, selection and activation stay in the cache.

A vector holds neighbouring d. The image is `[C_in, rows, LANES]`, with the padding's zeros around it.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import ConvOptions
from fastfm.kernels.cpu.activation import ACTIVATIONS
from fastfm.kernels.cpu.compiling import inlined
from fastfm.kernels.cpu.gather import Reader, open_reader, read_sample, row_of
from fastfm.kernels.cpu.launch import Kernel, Packed, pack
from fastfm.kernels.cpu.scatter import Sink
from fastfm.kernels.cpu.selection import Selection, new_wires, plan_selection, select, unselect
from fastfm.kernels.cpu.sending import Sender
from fastfm.kernels.cpu.source import Source, source_of
from fastfm.kernels.cpu.threads import parts_for
from fastfm.kernels.cpu.tiles import TILE, add_products, load_tile, new_tile, store_tile
from fastfm.kernels.cpu.vectors import LANES, address_of, load, splat, store, sum_lanes
from fastfm.kernels.cpu.workspace import Output, Positions, Reals, Thread, new_reals, own_share
from fastfm.lookups.lookup import Embeddings


class Geometry(NamedTuple):
    filters: int
    channels: int
    height: int  # of a filter
    size: int  # of an input column
    top: int
    length: int
    stride: int
    dilation: int
    rows: int  # of the image and of the slopes: enough for whole tiles to stay inside


@functools.lru_cache(maxsize=1024)
def geometry_of(weight_shape: tuple, size: int, options: ConvOptions) -> Packed:
    filters, channels, height, _ = weight_shape
    rows = (
        max((options.length + TILE) * options.stride, options.top + size + TILE)
        + (height + TILE) * options.dilation
    )
    geometry = Geometry(
        filters, channels, height, size, options.top, options.length, options.stride, options.dilation, rows
    )
    return pack(geometry, geometry)


@inlined
def _fill_image(image: Reals, reader: Reader, g: Geometry, d: int) -> None:
    """A field is a row of the one channel, or else a whole channel."""
    shape = reader.x.shape
    for f in range(shape.fields):
        start = image + (g.top + (f * g.rows if shape.fields * shape.partners > g.size else f)) * LANES
        for partner in range(shape.partners):
            store(start + partner * LANES, load(row_of(reader, f) + partner * shape.dim + d, shape.dim - d))


@Kernel
def _forward(
    thread: Thread,
    out: Output,
    positions: Positions,
    x: Source,
    weight: Reals,
    bias: Reals,
    g: Geometry,
    plan: Selection,
) -> None:
    reader, wires, dim = open_reader(thread, x), new_wires(thread, plan), x.shape.dim
    image, sums = new_reals(thread, g.channels * g.rows * LANES), new_reals(thread, (g.length + TILE) * LANES)
    first, stop = own_share(thread, 0, x.batch)
    for sample in range(first, stop):
        read_sample(reader, sample)
        for d in range(0, dim, LANES):
            _fill_image(image, reader, g, d)
            for f in range(g.filters):
                for p in range(0, g.length, TILE):
                    tile = new_tile(bias[f] if address_of(bias) else thread.zero)
                    for c in range(g.channels):
                        taps, window = (
                            weight + (f * g.channels + c) * g.height,
                            image + (c * g.rows + p * g.stride) * LANES,
                        )
                        for t in range(g.height):
                            tile = add_products(
                                tile, taps + t, 0, window + t * g.dilation * LANES, g.stride * LANES
                            )
                    store_tile(sums + p * LANES, LANES, tile)
                at = (sample * g.filters + f) * plan.k * dim + d
                saved = positions + at if address_of(positions) else positions
                select(plan, wires, sums, LANES, min(dim - d, LANES), out + at, saved, dim)


@Kernel
def _backward(
    thread: Thread,
    sink: Sink,
    parameter_sums: Output,
    grad: Reals,
    result: Reals,
    positions: Positions,
    x: Source,
    weight: Reals,
    g: Geometry,
    k: int,
    activation: int,
) -> None:
    """`parameter_sums` is `[threads, filters, channels * height + 1]`, the bias last, and is added to.

    The slope of output p lies at row `reach + p * stride`, so that an input's are a window of rows.
    """
    reader, dim, reach = open_reader(thread, x), x.shape.dim, (g.height - 1) * g.dilation
    image, slopes = (
        new_reals(thread, g.channels * g.rows * LANES),
        new_reals(thread, g.filters * g.rows * LANES),
    )
    taps = (g.height + TILE - 1) // TILE * TILE
    weight_sums, bias_sums = (
        new_reals(thread, g.filters * g.channels * taps * LANES),
        new_reals(thread, g.filters * LANES),
    )
    spare, step = new_reals(thread, max(k, TILE) * LANES), g.stride * LANES
    first, stop = own_share(thread, sink.first, sink.stop)
    for sample in range(first, stop):
        if address_of(parameter_sums):
            read_sample(reader, sample)
        for d in range(0, dim, LANES):
            lanes = min(dim - d, LANES)
            for f in range(g.filters):
                column, at = slopes + (f * g.rows + reach) * LANES, (sample * g.filters + f) * k * dim + d
                for p in range(g.length):
                    store(column + p * step, splat(thread.zero))
                unselect(
                    column, step, lanes, grad + at, result + at, positions + at, dim, k, activation, spare
                )
            if address_of(parameter_sums):
                _fill_image(image, reader, g, d)
                _add_parameter_slopes(weight_sums, bias_sums, taps, slopes + reach * LANES, image, g)
            for c in range(g.channels if address_of(sink.rows) else 0):
                for i in range(0, g.size, TILE):
                    tile = new_tile(thread.zero)
                    for f in range(g.filters):
                        factors, window = (
                            weight + (f * g.channels + c) * g.height,
                            slopes + (f * g.rows + reach + g.top + i) * LANES,
                        )
                        for t in range(g.height):
                            tile = add_products(tile, factors + t, 0, window + -t * g.dilation * LANES, LANES)
                    store_tile(spare, LANES, tile)
                    rows = sink.rows + ((sample * g.channels + c) * g.size + i) * dim + d
                    for r in range(min(TILE, g.size - i)):
                        store(rows + r * dim, load(spare + r * LANES), lanes)
    for f in range(g.filters if address_of(parameter_sums) else 0):
        sums = parameter_sums + (thread.part * g.filters + f) * (g.channels * g.height + 1)
        for c in range(g.channels):
            for t in range(g.height):
                sums[c * g.height + t] += sum_lanes(
                    load(weight_sums + ((f * g.channels + c) * taps + t) * LANES)
                )
        sums[g.channels * g.height] += sum_lanes(load(bias_sums + f * LANES))


@inlined
def _add_parameter_slopes(
    weight_sums: Reals, bias_sums: Reals, taps: int, slopes: Reals, image: Reals, g: Geometry
) -> None:
    step, tap_step = g.stride * LANES, g.dilation * LANES
    for f in range(g.filters):
        column, total = slopes + f * g.rows * LANES, load(bias_sums + f * LANES)
        for p in range(g.length):
            total += load(column + p * step)
        store(bias_sums + f * LANES, total)
        for c in range(g.channels):
            for t in range(0, taps, TILE):
                sums, window = (
                    weight_sums + ((f * g.channels + c) * taps + t) * LANES,
                    image + c * g.rows * LANES + t * tap_step,
                )
                tile = load_tile(sums, LANES)
                for p in range(g.length):
                    tile = add_products(tile, load(column + p * step), 0, window + p * step, tap_step)
                store_tile(sums, LANES, tile)


def _work(x: Embeddings, weight: Tensor, options: ConvOptions) -> int:
    batch, *_, dim = x.shape
    return batch * len(weight) * options.length * dim * 8


def forward(
    outputs: list[Tensor], x: Embeddings, weight: Tensor, bias: Tensor | None, options: ConvOptions
) -> None:
    real = sum_dtype(x.dtype)
    _forward(
        parts_for(_work(x, weight, options)),
        real,
        out=outputs[0],
        positions=outputs[1] if len(outputs) == 2 else None,
        x=source_of(x, real),
        weight=weight,
        bias=bias,
        g=geometry_of(weight.shape, x.shape[-2], options),
        plan=plan_selection(options.k, options.length, options.by_position, ACTIVATIONS[options.activation]),
    )


def backward(
    grad: Tensor,
    outputs: list[Any],
    gradients: list[Any],
    x: Embeddings,
    weight: Tensor,
    options: ConvOptions,
) -> None:
    of_x, of_weight, of_bias = gradients
    real, parts = sum_dtype(x.dtype), parts_for(_work(x, weight, options))
    grad, weight = grad.to(real).contiguous(), weight.to(real).contiguous()
    result = None if outputs[0] is None else outputs[0].to(real).contiguous()
    sender, sums = Sender(of_x, x, real), None
    if of_weight is not None or of_bias is not None:
        sums = torch.zeros(parts, len(weight), weight.shape[1:].numel() + 1, dtype=real, device=grad.device)
    for sink, _ in sender.sinks(owns_rows=False):
        _backward(
            parts,
            real,
            sink=sink,
            parameter_sums=sums,
            grad=grad,
            result=result,
            positions=outputs[1].contiguous(),
            x=sender.source,
            weight=weight,
            g=geometry_of(weight.shape, x.shape[-2], options),
            k=options.k,
            activation=ACTIVATIONS[options.activation],
        )
    sender.finish()
    if sums is not None:
        sums = sums.sum(0)
        if of_weight is not None:
            of_weight.view(len(weight), -1).copy_(sums[:, :-1])
        if of_bias is not None:
            of_bias.copy_(sums[:, -1])
