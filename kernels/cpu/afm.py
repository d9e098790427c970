"""AFM's attention pooling, a vector of pairs at a time. The softmax streams, so pairs are never listed."""

from typing import Any, NamedTuple

import torch
from numba import int32
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import AFMOptions
from fastfm.kernels.cpu.activation import exp
from fastfm.kernels.cpu.compiling import inlined, outlined
from fastfm.kernels.cpu.gather import Reader, open_reader, read_sample, row_of
from fastfm.kernels.cpu.launch import Kernel
from fastfm.kernels.cpu.noise import noise_from
from fastfm.kernels.cpu.scatter import Sink
from fastfm.kernels.cpu.sending import Sender
from fastfm.kernels.cpu.source import Source, source_of
from fastfm.kernels.cpu.threads import parts_for
from fastfm.kernels.cpu.tiles import TILE, add_products, load_tile, new_tile, store_tile, transpose
from fastfm.kernels.cpu.vectors import (
    LANES,
    address_of,
    any_lane,
    fma,
    lane_numbers,
    load,
    splat,
    store,
    sum_lanes,
    where,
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


class Work(NamedTuple):
    """One thread's copy of the attention network, and its memory for a block of `LANES` pairs."""

    x: Reader
    width: int  # A, rounded up to whole tiles
    network: Reals  # [A, pitch] weights, then [A] biases, then [A] projections
    partners: Integers  # [2, LANES]: each pair's i and j
    rows: Integers  # [LANES]: the addresses of the rows of `products`
    products: Reals  # [LANES, pitch]
    columns: Reals  # [pitch, LANES]: the same, transposed
    hidden: Reals  # [A, LANES], after the relu


@outlined
def _open_work(thread: Thread, x: Source, weight: Reals, bias: Reals, projection: Reals, units: int) -> Work:
    reader, width = open_reader(thread, x), round_up(units, TILE)
    pitch = reader.pitch
    network, products = new_reals(thread, width * (pitch + 2)), new_reals(thread, (2 * pitch + width) * LANES)
    for a in range(units):
        for d in range(reader.width):
            network[a * pitch + d] = weight[a * reader.width + d]
        network[width * pitch + a], network[width * (pitch + 1) + a] = bias[a], projection[a]
    partners = new_integers(thread, 3 * LANES)
    for lane in range(LANES):
        partners[2 * LANES + lane] = address_of(products + lane * pitch)
    columns = products + pitch * LANES
    return Work(
        reader, width, network, partners, partners + 2 * LANES, products, columns, columns + pitch * LANES
    )


@inlined
def _score_block(work: Work, i: int, j: int, count: int) -> tuple[Any, int, int]:
    """The scores of `count` pairs from (i, j) on, and the pair after them. Later lanes repeat the last."""
    reader, pitch, dim = work.x, work.x.pitch, work.x.width
    for lane in range(LANES):
        work.partners[lane], work.partners[LANES + lane] = i, j
        for d in range(0, dim, LANES):
            product = load(row_of(reader, i) + d, dim - d) * load(row_of(reader, j) + d, dim - d)
            store(work.products + lane * pitch + d, product)
        if lane + 1 < count or lane + 1 == LANES:
            i, j = (i, j + 1) if j + 1 < reader.x.shape.fields else (i + 1, i + 2)
    for d in range(0, dim, LANES):
        transpose(work.columns + d * LANES, LANES, work.rows, d, LANES)
    scores, biases = splat(reader.zero), work.network + work.width * pitch
    for first in range(0, work.width, TILE):
        tile = new_tile(reader.zero)
        for d in range(dim):
            tile = add_products(tile, work.network + first * pitch + d, pitch, work.columns + d * LANES, 0)
        store_tile(work.hidden + first * LANES, LANES, tile)
        for a in range(first, first + TILE):
            unit = load(work.hidden + a * LANES) + biases[a]
            unit = where(unit < 0.0, 0.0, unit)
            store(work.hidden + a * LANES, unit)
            scores = fma(unit, biases[work.width + a], scores)
    return scores, i, j


@inlined
def _dropped(numbers: Any, seeds: Integers, sample: int, pair: int, threshold: int, scale: float) -> Any:
    if not address_of(seeds):
        return numbers
    return where(noise_from(pair, seeds[sample]) < threshold, 0.0, numbers * scale)


@Kernel
def _forward(
    thread: Thread,
    out: Output,
    saved: Output,
    x: Source,
    weight: Reals,
    bias: Reals,
    projection: Reals,
    units: int,
    seeds: Integers,
    threshold: int,
    scale: float,
) -> None:
    work, dim, pairs = (
        _open_work(thread, x, weight, bias, projection, units),
        x.shape.dim,
        x.shape.fields * (x.shape.fields - 1) // 2,
    )
    sums = new_reals(thread, (dim + 1) * LANES)  # by lane: each d's weighted sum, then room for the scores
    spare = sums + dim * LANES
    first, stop = own_share(thread, 0, x.batch)
    for sample in range(first, stop):
        read_sample(work.x, sample)
        largest, mass, i, j = thread.zero, thread.zeros, 0, 1
        for d in range(dim):
            store(sums + d * LANES, thread.zeros)
        for pair in range(0, pairs, LANES):
            scores, i, j = _score_block(work, i, j, pairs - pair)
            if pair == 0 or any_lane(scores > largest):
                store(spare, scores)
                before = spare[0] if pair == 0 else largest
                largest = before
                for lane in range(LANES):
                    largest = max(largest, spare[lane])
                shrink = exp(splat(before - largest))
                mass *= shrink
                for d in range(dim):
                    store(sums + d * LANES, load(sums + d * LANES) * shrink)
            attention = where(lane_numbers(int32) < min(pairs - pair, LANES), exp(scores - largest), 0.0)
            mass += attention
            attention = _dropped(attention, seeds, sample, pair, threshold, scale)
            for d in range(dim):
                store(
                    sums + d * LANES, fma(attention, load(work.columns + d * LANES), load(sums + d * LANES))
                )
        total = sum_lanes(mass) if pairs else thread.zero + 1
        for d in range(dim):
            out[sample * dim + d] = sum_lanes(load(sums + d * LANES)) / total
        if address_of(saved):
            for d in range(dim):
                saved[sample * (dim + 2) + d] = out[sample * dim + d]
            saved[sample * (dim + 2) + dim], saved[sample * (dim + 2) + dim + 1] = largest, total


@Kernel
def _backward(
    thread: Thread,
    sink: Sink,
    network_sums: Output,
    grad: Reals,
    saved: Reals,
    x: Source,
    weight: Reals,
    bias: Reals,
    projection: Reals,
    units: int,
    seeds: Integers,
    threshold: int,
    scale: float,
) -> None:
    """`network_sums` is `[threads, A, D + 2]`, with the bias and the projection last, and is added to."""
    work, dim, fields = _open_work(thread, x, weight, bias, projection, units), x.shape.dim, x.shape.fields
    pairs, pitch, width = fields * (fields - 1) // 2, work.x.pitch, work.width
    weight_sums, unit_sums = new_reals(thread, width * pitch), new_reals(thread, 2 * width * LANES)
    slopes, results = new_reals(thread, fields * pitch), new_reals(thread, (TILE + 1) * LANES)
    shares, projections = results + TILE * LANES, work.network + width * (pitch + 1)
    first, stop = own_share(thread, sink.first, sink.stop)
    for sample in range(first, stop):
        read_sample(work.x, sample)
        upstream, kept, expected, i, j = grad + sample * dim, saved + sample * (dim + 2), thread.zero, 0, 1
        for d in range(dim):
            expected += upstream[d] * kept[d]
        for at in range(0, fields * pitch, LANES):
            store(slopes + at, thread.zeros)
        for pair in range(0, pairs, LANES):
            count = min(pairs - pair, LANES)
            scores, i, j = _score_block(work, i, j, pairs - pair)
            attention = where(lane_numbers(int32) < count, exp(scores - kept[dim]) / kept[dim + 1], 0.0)
            share, dots = _dropped(attention, seeds, sample, pair, threshold, scale), thread.zeros
            for d in range(dim):
                dots = fma(load(work.columns + d * LANES), upstream[d], dots)
            store(shares, share)
            of_scores = share * dots - attention * expected
            for a in range(width):  # `hidden` becomes its own gradient
                unit, sums = load(work.hidden + a * LANES), unit_sums + 2 * a * LANES
                of_unit = where(unit <= 0.0, 0.0, of_scores * projections[a])
                store(work.hidden + a * LANES, of_unit)
                store(sums, load(sums) + of_unit)
                store(sums + LANES, fma(of_scores, unit, load(sums + LANES)))
            for d in range(0, dim, LANES):
                for a in range(0, width if address_of(network_sums) else 0, TILE):
                    tile = load_tile(weight_sums + a * pitch + d, pitch)
                    for lane in range(count):
                        tile = add_products(
                            tile, work.hidden + a * LANES + lane, LANES, work.products + lane * pitch + d, 0
                        )
                    store_tile(weight_sums + a * pitch + d, pitch, tile)
                for start in range(0, count if address_of(sink.rows) else 0, TILE):
                    tile = add_products(new_tile(thread.zero), shares + start, 1, upstream + d, 0, dim - d)
                    for a in range(units):
                        tile = add_products(
                            tile, work.hidden + a * LANES + start, 1, work.network + a * pitch + d, 0
                        )
                    store_tile(results, LANES, tile)
                    for lane in range(start, min(start + TILE, count)):
                        of_product = load(results + (lane - start) * LANES)
                        _add_product(
                            slopes + d,
                            work.x,
                            work.partners[lane],
                            work.partners[LANES + lane],
                            d,
                            of_product,
                        )
                        _add_product(
                            slopes + d,
                            work.x,
                            work.partners[LANES + lane],
                            work.partners[lane],
                            d,
                            of_product,
                        )
        for f in range(fields if address_of(sink.rows) else 0):
            for d in range(0, dim, LANES):
                store(sink.rows + (sample * fields + f) * dim + d, load(slopes + f * pitch + d), dim - d)
    for a in range(units if address_of(network_sums) else 0):
        sums = network_sums + (thread.part * units + a) * (dim + 2)
        for d in range(dim):
            sums[d] += weight_sums[a * pitch + d]
        for at in range(2):
            sums[dim + at] += sum_lanes(load(unit_sums + (2 * a + at) * LANES))


@inlined
def _add_product(slopes: Reals, reader: Reader, f: int, partner: int, d: int, of_product: Any) -> None:
    own = slopes + f * reader.pitch
    store(own, fma(of_product, load(row_of(reader, partner) + d, reader.width - d), load(own)))


def _arguments(
    x: Embeddings, network: tuple[Tensor, ...], seeds: Tensor | None, options: AFMOptions
) -> tuple[int, dict[str, Any]]:
    """The number of threads, and what both kernels take."""
    (batch, fields, dim), (weight, bias, projection) = x.shape, network
    named = {"weight": weight, "bias": bias, "projection": projection, "units": len(weight)}
    dropout = {
        "seeds": None if seeds is None else seeds.long().contiguous(),
        "threshold": options.threshold,
        "scale": options.scale,
    }
    return parts_for(batch * fields**2 * dim * len(weight) // 16), named | dropout


def forward(
    outputs: list[Tensor],
    x: Embeddings,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor,
    seeds: Tensor | None,
    options: AFMOptions,
) -> None:
    real, (parts, shared) = sum_dtype(x.dtype), _arguments(x, (weight, bias, projection), seeds, options)
    _forward(
        parts,
        real,
        out=outputs[0],
        saved=outputs[1] if len(outputs) == 2 else None,
        x=source_of(x, real),
        **shared,
    )


def backward(
    grad: Tensor,
    outputs: list[Tensor],
    gradients: list[Any],
    x: Embeddings,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor,
    seeds: Tensor | None,
    options: AFMOptions,
) -> None:
    real, (parts, shared) = sum_dtype(x.dtype), _arguments(x, (weight, bias, projection), seeds, options)
    sender, grad, sums = Sender(gradients[0], x, real), grad.to(real).contiguous(), None
    if any(gradient is not None for gradient in gradients[1:]):
        sums = torch.zeros(parts, len(weight), weight.shape[1] + 2, dtype=real, device=grad.device)
    for sink, _ in sender.sinks(owns_rows=False):
        _backward(
            parts, real, sink=sink, network_sums=sums, grad=grad, saved=outputs[1], x=sender.source, **shared
        )
    sender.finish()
    if sums is not None:
        sums = sums.sum(0)
        for gradient, total in zip(gradients[1:], (sums[:, :-2], sums[:, -2], sums[:, -1]), strict=False):
            if gradient is not None:
                gradient.copy_(total)
