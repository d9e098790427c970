"""Pair dot products and FwFM: each sample's Gram matrix, a tile of fields against a vector of them."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import PairwiseOptions
from fastfm.kernels.cpu.compiling import inlined, outlined
from fastfm.kernels.cpu.gather import Reader, first_order, open_reader, prefetch_row, read_sample
from fastfm.kernels.cpu.launch import Kernel, Packed, pack
from fastfm.kernels.cpu.scatter import Sink
from fastfm.kernels.cpu.sending import Sender, send_first_order
from fastfm.kernels.cpu.source import NO_SOURCE, Source, source_of
from fastfm.kernels.cpu.threads import parts_for
from fastfm.kernels.cpu.tiles import TILE, add_products, new_tile, store_tile, transpose
from fastfm.kernels.cpu.vectors import (
    LANES,
    address_of,
    bytes_in,
    fma,
    load,
    pointer_to,
    splat,
    store,
    sum_lanes,
)
from fastfm.kernels.cpu.workspace import (
    Integers,
    Output,
    Reals,
    Thread,
    new_integers,
    new_reals,
    own_share,
    round_up,
)
from fastfm.lookups.lookup import Embeddings


class Triangle(NamedTuple):
    size: int  # fields, `first` included
    pairs: int
    lower: int
    gap: int  # 1 if the diagonal is left out


class Work(NamedTuple):
    """One thread's memory for a sample."""

    x: Reader
    first: Reader
    triangle: Triangle
    pitch: int  # of `columns` and `square`
    rows: Integers  # addresses: `first`, then x's fields, then zeros
    columns: Reals  # [D, size]: the rows, transposed
    square: Reals  # [size, size]


@outlined
def _open_work(thread: Thread, x: Source, first: Source, triangle: Triangle) -> Work:
    reader, pitch = open_reader(thread, x), round_up(triangle.size, LANES)
    rows = new_integers(thread, pitch)
    for f in range(pitch):
        rows[f] = address_of(reader.zeros)
    columns, square = new_reals(thread, reader.pitch * pitch), new_reals(thread, pitch * pitch)
    return Work(reader, open_reader(thread, first), triangle, pitch, rows, columns, square)


@inlined
def _read(work: Work, sample: int) -> None:
    read_sample(work.x, sample)
    extra = work.first.x.shape.fields
    if extra:
        read_sample(work.first, sample)
        work.rows[0] = work.first.rows[0]
    for f in range(work.x.x.shape.fields):
        work.rows[extra + f] = work.x.rows[f]


@inlined
def _partners(triangle: Triangle, i: int) -> tuple[int, int]:
    """The range of j that is listed with i."""
    return (0, i + 1 - triangle.gap) if triangle.lower else (i + triangle.gap, triangle.size)


@inlined
def _copy(target: Reals, source: Reals, count: int) -> None:
    for at in range(0, count, LANES):
        store(target + at, load(source + at, count - at), count - at)


@outlined
def _list_dots(work: Work, out: Reals) -> None:
    triangle, pitch, dim, columns = work.triangle, work.pitch, work.x.width, work.columns
    for f in range(0, pitch, LANES):
        for d in range(0, dim, LANES):
            transpose(columns + d * pitch + f, pitch, work.rows + f, d, dim - d)
    for i in range(0, triangle.size, TILE):
        first, stop = (0, i + TILE) if triangle.lower else (i // LANES * LANES, triangle.size)
        for j in range(first, stop, LANES):
            tile = new_tile(work.x.zero)
            for d in range(dim):
                tile = add_products(tile, columns + d * pitch + i, 1, columns + d * pitch + j, 0)
            store_tile(work.square + i * pitch + j, pitch, tile)
    for i in range(triangle.size):
        first, stop = _partners(triangle, i)
        _copy(out, work.square + i * pitch + first, stop - first)
        out += stop - first


@Kernel
def _forward(
    thread: Thread, out: Output, x: Source, first: Source, weight: Reals, linear: Source, triangle: Triangle
) -> None:
    work, weights, pairs = _open_work(thread, x, first, triangle), open_reader(thread, linear), triangle.pairs
    dots = new_reals(thread, round_up(pairs, LANES) if address_of(weight) else 0)
    first_sample, stop = own_share(thread, 0, x.batch)
    for sample in range(first_sample, stop):
        _read(work, sample)
        if not address_of(weight):
            prefetch_row(address_of(out + sample * pairs), min(pairs, 2048) * bytes_in(out))
        _list_dots(work, dots if address_of(weight) else out + sample * pairs)
        if address_of(weight):
            total = splat(thread.zero)
            for at in range(0, pairs, LANES):
                total = fma(load(dots + at), load(weight + at, pairs - at), total)
            out[sample] = sum_lanes(total) + first_order(weights, sample)


@inlined
def _spread(square: Reals, pitch: int, triangle: Triangle, listed: Reals) -> None:
    """A number for each pair, into its place in a square whose other places stay zero."""
    for i in range(triangle.size):
        first, stop = _partners(triangle, i)
        _copy(square + i * pitch + first, listed, stop - first)
        listed += stop - first


@Kernel
def _backward(
    thread: Thread,
    sink: Sink,
    first_out: Output,
    weight_sums: Output,
    grad: Reals,
    x: Source,
    first: Source,
    weight: Reals,
    triangle: Triangle,
) -> None:
    """The fields get (M + M transposed) @ rows, where the triangle M holds the pairs' gradients.

    `weight_sums` is `[threads, pairs]`, and is added to.
    """
    work = _open_work(thread, x, first, triangle)
    size, pairs, pitch, dim, extra = (
        triangle.size,
        triangle.pairs,
        work.pitch,
        work.x.width,
        first.shape.fields,
    )
    factors, results = new_reals(thread, pitch * pitch), new_reals(thread, TILE * LANES)
    dots = new_reals(thread, 2 * round_up(pairs, LANES) if address_of(weight_sums) else 0)
    totals = dots + round_up(pairs, LANES)
    if address_of(weight):
        _spread(factors, pitch, triangle, weight)
    first_sample, stop = own_share(thread, sink.first, sink.stop)
    for sample in range(first_sample, stop):
        _read(work, sample)
        if not address_of(weight):
            _spread(factors, pitch, triangle, grad + sample * pairs)
            prefetch_row(address_of(grad + (sample + 1) * pairs), min(pairs, 2048) * bytes_in(grad))
        for i in range(0, size if address_of(sink.rows) or address_of(first_out) else 0, TILE):
            before, after = (0, min(i + TILE, size)), (i, size)
            across, down = (before, after) if triangle.lower else (after, before)
            for d in range(0, dim, LANES):
                tile = new_tile(thread.zero)
                for j in range(across[0], across[1]):
                    tile = add_products(
                        tile, factors + i * pitch + j, pitch, pointer_to(work.rows[j], grad) + d, 0, dim - d
                    )
                for j in range(down[0], down[1]):
                    tile = add_products(
                        tile, factors + j * pitch + i, 1, pointer_to(work.rows[j], grad) + d, 0, dim - d
                    )
                store_tile(results, LANES, tile)
                for f in range(i - extra, min(i + TILE, size) - extra):
                    row = load(results + (f + extra - i) * LANES)
                    row = row * grad[sample] if address_of(weight) else row
                    target, at = (first_out, sample) if f < 0 else (sink.rows, sample * x.shape.fields + f)
                    if address_of(target):
                        store(target + at * dim + d, row, dim - d)
        if address_of(weight_sums):
            _list_dots(work, dots)
            for at in range(0, pairs, LANES):
                store(totals + at, fma(load(dots + at), grad[sample], load(totals + at)))
    for at in range(pairs if address_of(weight_sums) else 0):
        weight_sums[thread.part * pairs + at] += totals[at]


@functools.lru_cache(maxsize=1024)
def _triangle(size: int, options: PairwiseOptions) -> Packed:
    gap = int(not options.diagonal)
    return pack(Triangle(size=size, pairs=size * (size + 1 - 2 * gap) // 2, lower=options.lower, gap=gap))


def _prepare(x: Embeddings, first: Tensor | None, options: PairwiseOptions) -> tuple[Packed, Packed, int]:
    """`first` as a source, the triangle, and the work."""
    batch, fields, dim = x.shape
    size = fields + (first is not None)
    head = NO_SOURCE if first is None else source_of(first[:, None], sum_dtype(x.dtype))
    return head, _triangle(size, options), batch * size * (size + 16) * (dim + 16) // 24


def forward(
    outputs: list[Tensor],
    x: Embeddings,
    first: Tensor | None,
    pair_weight: Tensor | None,
    linear: Embeddings | None,
    options: PairwiseOptions,
) -> None:
    real, (head, triangle, work) = sum_dtype(x.dtype), _prepare(x, first, options)
    if pair_weight is not None and not len(pair_weight):  # so that it has an address
        pair_weight = pair_weight.new_zeros(1)
    _forward(
        parts_for(work),
        real,
        out=outputs[0],
        x=source_of(x, real),
        first=head,
        weight=pair_weight,
        linear=source_of(linear, real),
        triangle=triangle,
    )


def backward(
    grad: Tensor,
    outputs: list[Tensor],
    gradients: list[Any],
    x: Embeddings,
    first: Tensor | None,
    pair_weight: Tensor | None,
    linear: Embeddings | None,
    options: PairwiseOptions,
) -> None:
    of_x, of_first, of_weight, of_linear = gradients
    real, (head, triangle, work) = sum_dtype(x.dtype), _prepare(x, first, options)
    grad, parts, sender = grad.to(real).contiguous(), parts_for(work), Sender(of_x, x, real)
    if pair_weight is not None:
        pair_weight = pair_weight.to(real).contiguous() if len(pair_weight) else grad.new_zeros(1)
    first_sums = None if of_first is None else torch.empty_like(of_first, dtype=real)
    weight_sums = None if of_weight is None else grad.new_zeros(parts, len(of_weight))
    for sink, _ in sender.sinks(owns_rows=False):
        _backward(
            parts,
            real,
            sink=sink,
            first_out=first_sums,
            weight_sums=weight_sums,
            grad=grad,
            x=sender.source,
            first=head,
            weight=pair_weight,
            triangle=triangle,
        )
    sender.finish()
    if first_sums is not None:
        of_first.copy_(first_sums)
    if weight_sums is not None:
        of_weight.copy_(weight_sums.sum(0))
    send_first_order(grad, of_linear, linear, real, sender)
