"""FFM. A pair's two vectors are a few numbers each, so most vectors here are no longer than those."""

import math
from typing import Any

from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import FFMOptions
from fastfm.kernels.cpu.by_partner import side_by_side
from fastfm.kernels.cpu.compiling import inlined
from fastfm.kernels.cpu.gather import Reader, first_order, open_reader, read_sample, row_of
from fastfm.kernels.cpu.launch import Kernel
from fastfm.kernels.cpu.scatter import Sink, entry_at, list_entries, open_entries, send
from fastfm.kernels.cpu.sending import Sender, send_first_order
from fastfm.kernels.cpu.source import Source, source_of
from fastfm.kernels.cpu.threads import parts_for
from fastfm.kernels.cpu.tiles import transpose
from fastfm.kernels.cpu.vectors import (
    LANES,
    fma,
    lane_numbers,
    lanes_in,
    load,
    splat,
    store,
    sum_lanes,
    where,
)
from fastfm.kernels.cpu.workspace import Output, Reals, Thread, new_reals, own_share
from fastfm.lookups.lookup import Embeddings

ALL, PAIR, NONE = range(3)
_REDUCTIONS = {"all": ALL, "pair": PAIR, "none": NONE}


@inlined
def _pair(i: int, j: int, fields: int) -> int:
    """Where pair i < j stands in `triu_indices`."""
    return (i * (2 * fields - 3 - i) >> 1) + j - 1


@inlined
def _sum_of_pairs(thread: Thread, strip: Reals, reader: Reader) -> Any:
    """In whole vectors, where several partners fill one. The same design gains the backward nothing."""
    dim, total = lanes_in(thread.zeros), splat(thread.zero)
    side, fields = LANES // dim, reader.x.shape.fields
    for first in range(0, fields, side):
        start = first * dim
        for j in range(first, fields, side):  # strip[r, j] = x[j, first + r]
            transpose(
                strip + j * dim, reader.pitch, reader.rows + j, start, reader.width - start, thread.zeros
            )
        for i in range(first, min(first + side, fields)):
            own, mirrored = row_of(reader, i), strip + (i - first) * reader.pitch
            products = load(own + start, reader.width - start) * load(mirrored + start)
            subtotal = where(lane_numbers(reader.rows) >= (i + 1 - first) * dim, products, 0)
            for at in range(start + LANES, reader.width, LANES):
                subtotal = fma(load(own + at, reader.width - at), load(mirrored + at), subtotal)
            total += subtotal
    return sum_lanes(total)


@Kernel
def forward_kernel(thread: Thread, out: Output, x: Source, linear: Source, dim: int, reduce: int) -> None:
    reader, weights, fields = open_reader(thread, x), open_reader(thread, linear), x.shape.fields
    pairs, zero = fields * (fields - 1) // 2, thread.zeros
    strip = new_reals(thread, LANES // lanes_in(zero) * reader.pitch)
    first, stop = own_share(thread, 0, x.batch)
    for sample in range(first, stop):
        read_sample(reader, sample)
        if reduce == ALL and dim == lanes_in(zero) < LANES:
            out[sample] = _sum_of_pairs(thread, strip, reader) + first_order(weights, sample)
            continue
        total = zero
        for i in range(fields - 1):
            own, start = row_of(reader, i), sample * pairs + _pair(i, 0, fields)
            for d in range(0, max(dim, 1), lanes_in(thread.zeros)):
                count, across, subtotal = dim - d, i * dim + d, zero
                for j in range(i + 1, fields):
                    a, b = (
                        load(own + j * dim + d, count, thread.zeros),
                        load(row_of(reader, j) + across, count, thread.zeros),
                    )
                    if reduce == ALL:
                        subtotal = fma(a, b, subtotal)
                    elif reduce == PAIR:
                        out[start + j] = sum_lanes(a * b) + (out[start + j] if d else thread.zero)
                    else:
                        store(out + (start + j) * dim + d, a * b, count)
                total += subtotal
        if reduce == ALL:
            out[sample] = sum_lanes(total) + first_order(weights, sample)


@Kernel
def backward_kernel(thread: Thread, sink: Sink, x: Source, grad: Reals, dim: int, reduce: int) -> None:
    reader, entries, fields = open_reader(thread, x), open_entries(thread, sink, x), x.shape.fields
    pairs = fields * (fields - 1) // 2
    for sample in range(entries.first_sample, entries.stop_sample):
        listed = list_entries(thread, sink, x, entries, sample)
        read_sample(reader, sample)
        for at in range(entries.first, listed, entries.step):
            i, target, weight = entry_at(entries, at)
            for d in range(0, dim, lanes_in(thread.zeros)):
                count, across = dim - d, i * dim + d
                scale = splat(grad[sample] if reduce == ALL else thread.zero, thread.zeros)
                send(sink, target + across, thread.zeros, thread.zero, count)
                for j in range(fields):
                    if j != i:
                        if reduce != ALL:
                            pair = sample * pairs + _pair(min(i, j), max(i, j), fields)
                            scale = (
                                splat(grad[pair], thread.zeros)
                                if reduce == PAIR
                                else load(grad + pair * dim + d, count, thread.zeros)
                            )
                        mirrored = load(row_of(reader, j) + across, count, thread.zeros)
                        send(sink, target + j * dim + d, scale * mirrored, weight, count)


def sizes_of(x: Embeddings) -> tuple[int, int]:
    """D, and the lanes for it."""
    _, fields, *row = x.shape
    dim = math.prod(row) // max(fields, 1)
    return dim, 4 if dim <= 4 else 8 if dim <= 8 else LANES


def forward(outputs: list[Tensor], x: Embeddings, linear: Embeddings | None, options: FFMOptions) -> None:
    real, (dim, lanes) = sum_dtype(x.dtype), sizes_of(x)
    forward_kernel(
        parts_for(math.prod(x.shape)),
        real,
        lanes,
        out=outputs[0],
        x=source_of(side_by_side(x), real),
        linear=source_of(linear, real),
        dim=dim,
        reduce=_REDUCTIONS[options.reduce],
    )


def backward(
    grad: Tensor,
    outputs: list[Tensor],
    gradients: list[Any],
    x: Embeddings,
    linear: Embeddings | None,
    options: FFMOptions,
) -> None:
    real, (dim, lanes), reduce, sender = sum_dtype(x.dtype), sizes_of(x), _REDUCTIONS[options.reduce], None
    grad = grad.to(real).contiguous()
    if gradients[0] is not None:
        sender, source = Sender(gradients[0], x, real), source_of(side_by_side(x), real)
        for sink, count in sender.sinks(owns_rows=True):
            parts = parts_for(count * sender.fields * sender.width)
            backward_kernel(parts, real, lanes, sink=sink, x=source, grad=grad, dim=dim, reduce=reduce)
        sender.finish()
    send_first_order(grad, gradients[1], linear, real, sender)
