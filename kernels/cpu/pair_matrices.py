"""`bilinear` with a matrix for each pair, summed over D. A vector holds one number of `LANES` samples."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastfm.common.checks import sum_dtype
from fastfm.common.options import BilinearOptions
from fastfm.kernels.cpu.compiling import inlined, outlined
from fastfm.kernels.cpu.launch import Kernel, Packed, pack
from fastfm.kernels.cpu.threads import parts_for
from fastfm.kernels.cpu.tiles import TILE, add_products, load_tile, new_tile, store_tile, transpose
from fastfm.kernels.cpu.vectors import LANES, address_of, fma, load, splat, store
from fastfm.kernels.cpu.workspace import Integers, Output, Reals, Thread, new_integers, new_reals, own_share


class Sizes(NamedTuple):
    batch: int
    fields: int
    dim: int
    pitch: int  # each side of a matrix, padded to whole tiles
    pairs: int
    by_pair: int  # whether the result is `[B, P]`, or else `[B]`


@outlined
def _to_lanes(block: Reals, rows: Reals, count: int, width: int, addresses: Integers) -> None:
    """`[count, width]` to `[width, LANES]`. Spare lanes repeat the last row."""
    for lane in range(LANES):
        addresses[lane] = address_of(rows + min(lane, count - 1) * width)
    for at in range(0, width, LANES):
        transpose(block + at * LANES, LANES, addresses, at, width - at)


@outlined
def _from_lanes(rows: Reals, block: Reals, count: int, width: int, addresses: Integers, spare: Reals) -> None:
    for at in range(0, width, LANES):
        for lane in range(LANES):
            addresses[lane] = address_of(block + (at + lane) * LANES)
        transpose(spare, LANES, addresses, 0, LANES)
        for lane in range(count):
            store(rows + lane * width + at, load(spare + lane * LANES), width - at)


@inlined
def _multiply(out: Reals, matrix: Reals, across: int, down: int, field: Reals, dim: int, zero: Any) -> None:
    """`out[r]` sums `matrix[r * across + d * down] * field[d]` over d."""
    for r in range(0, dim, TILE):
        tile = new_tile(zero)
        for d in range(dim):
            tile = add_products(tile, matrix + r * across + d * down, across, field + d * LANES, 0)
        store_tile(out + r * LANES, LANES, tile)


@inlined
def _add_scaled(sums: Reals, terms: Reals, scale: Any, dim: int) -> None:
    for at in range(0, dim * LANES, LANES):
        store(sums + at, fma(load(terms + at), scale, load(sums + at)))


@Kernel
def _forward(thread: Thread, out: Output, x: Reals, weight: Reals, n: Sizes) -> None:
    width, addresses = n.fields * n.dim, new_integers(thread, LANES)
    xs, dots = new_reals(thread, (width + LANES) * LANES), new_reals(thread, (n.pairs + LANES) * LANES)
    spare = new_reals(thread, max(n.pitch, LANES) * LANES)
    first, stop = own_share(thread, 0, (n.batch + LANES - 1) // LANES)
    for sample in range(first * LANES, stop * LANES, LANES):
        count, pair, total = min(n.batch - sample, LANES), 0, splat(thread.zero)
        _to_lanes(xs, x + sample * width, count, width, addresses)
        for i in range(n.fields):
            left, subtotal = xs + i * n.dim * LANES, splat(thread.zero)
            for j in range(i + 1, n.fields):
                _multiply(spare, weight + pair * n.pitch * n.pitch, 1, n.pitch, left, n.dim, thread.zero)
                dot = splat(thread.zero)
                for d in range(n.dim):
                    dot = fma(load(spare + d * LANES), load(xs + (j * n.dim + d) * LANES), dot)
                store(dots + pair * LANES, dot)
                pair, subtotal = pair + 1, subtotal + dot
            total += subtotal
        if n.by_pair:
            _from_lanes(out + sample * n.pairs, dots, count, n.pairs, addresses, spare)
        else:
            store(out + sample, total, count)


@Kernel
def _backward(thread: Thread, out: Output, grad: Reals, x: Reals, weight: Reals, n: Sizes) -> None:
    width, addresses = n.fields * n.dim, new_integers(thread, LANES)
    xs, sums = new_reals(thread, (width + LANES) * LANES), new_reals(thread, (width + LANES) * LANES)
    slopes = new_reals(thread, (n.pairs + LANES) * LANES)
    spare = new_reals(thread, max(n.pitch, LANES) * LANES)
    first, stop = own_share(thread, 0, (n.batch + LANES - 1) // LANES)
    for sample in range(first * LANES, stop * LANES, LANES):
        count, pair, listed = min(n.batch - sample, LANES), 0, n.pairs if n.by_pair else 1
        _to_lanes(xs, x + sample * width, count, width, addresses)
        _to_lanes(slopes, grad + sample * listed, count, listed, addresses)
        for at in range(width * LANES):
            sums[at] = 0
        for i in range(0, width * LANES, n.dim * LANES):
            for j in range(i + n.dim * LANES, width * LANES, n.dim * LANES):
                matrix, slope = weight + pair * n.pitch * n.pitch, load(slopes + pair * n.by_pair * LANES)
                _multiply(spare, matrix, 1, n.pitch, xs + i, n.dim, thread.zero)
                _add_scaled(sums + j, spare, slope, n.dim)
                _multiply(spare, matrix, n.pitch, 1, xs + j, n.dim, thread.zero)
                _add_scaled(sums + i, spare, slope, n.dim)
                pair += 1
        _from_lanes(out + sample * width, sums, count, width, addresses, spare)


@Kernel
def _weight_backward(thread: Thread, out: Output, grad: Reals, x: Reals, n: Sizes) -> None:
    """Adds to the padded matrices. Threads own pairs, and lanes run along a matrix's rows."""
    width, addresses = n.fields * n.dim, new_integers(thread, LANES)
    xs, slopes = new_reals(thread, (width + 2 * LANES) * LANES), new_reals(thread, (n.pairs + LANES) * LANES)
    factors, listed = new_reals(thread, TILE * LANES), n.pairs if n.by_pair else 1
    first, stop = own_share(thread, 0, n.pairs)
    for sample in range(0, n.batch, LANES):
        count, rows, start = min(n.batch - sample, LANES), x + sample * width, 0
        _to_lanes(xs, rows, count, width, addresses)
        _to_lanes(slopes, grad + sample * listed, count, listed, addresses)
        for i in range(n.fields):
            end = start + n.fields - 1 - i
            for pair in range(max(start, first), min(end, stop)):
                slope, right = load(slopes + pair * n.by_pair * LANES), rows + (pair - start + i + 1) * n.dim
                for d in range(0, n.dim, TILE):
                    scaled = add_products(
                        new_tile(thread.zero), slope, 0, xs + (i * n.dim + d) * LANES, LANES
                    )
                    store_tile(factors, LANES, scaled)
                    for e in range(0, n.dim, LANES):
                        sums = out + (pair * n.pitch + d) * n.pitch + e
                        tile = load_tile(sums, n.pitch, n.dim - e)
                        for lane in range(count):
                            tile = add_products(
                                tile, factors + lane, LANES, right + lane * width + e, 0, n.dim - e
                            )
                        store_tile(sums, n.pitch, tile, n.dim - e)
            start = end


def _prepare(x: Tensor, weight: Tensor, options: BilinearOptions) -> tuple[int, Tensor, Packed]:
    """The number of threads, the padded matrices, and the `Sizes`."""
    (batch, fields, dim), spare = x.shape, -x.shape[2] % TILE
    sizes = Sizes(batch, fields, dim, dim + spare, len(weight), options.reduce == "pair")
    padded = functional.pad(weight, (0, spare, 0, spare)) if spare else weight
    return parts_for(batch * weight.numel() // 8), padded, pack(sizes)


def forward(outputs: list[Tensor], x: Tensor, weight: Tensor, options: BilinearOptions) -> None:
    parts, padded, sizes = _prepare(x, weight, options)
    _forward(parts, sum_dtype(x.dtype), out=outputs[0], x=x, weight=padded, n=sizes)


def backward(
    grad: Tensor,
    outputs: list[Tensor],
    gradients: list[Any],
    x: Tensor,
    weight: Tensor,
    options: BilinearOptions,
) -> None:
    (of_x, of_weight), real, dim = gradients, sum_dtype(x.dtype), x.shape[2]
    parts, padded, sizes = _prepare(x, weight, options)
    x, grad = x.to(real).contiguous(), grad.to(real).contiguous()
    if of_x is not None and dim:
        _backward(parts, real, out=of_x, grad=grad, x=x, weight=padded, n=sizes)
    if of_weight is not None:
        sums = torch.zeros(padded.shape, dtype=real, device=x.device)
        _weight_backward(parts, real, out=sums, grad=grad, x=x, n=sizes)
        of_weight.copy_(sums[:, :dim, :dim])
