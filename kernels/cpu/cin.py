"""CIN as matrix products whose outer products stay in registers.

A column is a vector of neighbouring d of one sample. Threads copy a block of columns into scratch memory,
and run every tile of weights past it while both are in the cache.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastfm.common.checks import sum_dtype
from fastfm.kernels.cpu import dense
from fastfm.kernels.cpu.compiling import outlined
from fastfm.kernels.cpu.launch import Kernel, Packed, pack
from fastfm.kernels.cpu.sending import Sender
from fastfm.kernels.cpu.threads import parts_for
from fastfm.kernels.cpu.tiles import TILE, add_products, load_tile, new_tile, store_tile, transpose
from fastfm.kernels.cpu.vectors import LANES, address_of, fma, load, store
from fastfm.kernels.cpu.workspace import Output, Reals, Thread, new_integers, new_reals, own_share, round_up
from fastfm.lookups.lookup import Embeddings, Lookup

_BLOCK = 8  # columns
_TILES = 2 if LANES == 16 else 1  # that share each weight: AVX-512 has the registers for two


class Sizes(NamedTuple):
    columns: int
    dim: int
    fields: int
    inner: int  # rows of the operand that the weights sum over
    outer: int  # rows of the result


class Steps(NamedTuple):
    """The strides of a weight, seen as `[R / TILE, F, I, TILE]`."""

    tile: int
    field: int
    inner: int
    row: int


@outlined
def _move_block(
    block: Reals, tensor: Reals, rows: int, pitch: int, dim: int, first: int, stop: int, back: bool
) -> None:
    """Between columns `first` to `stop` of `[B, rows, D]`, and `[_BLOCK, pitch, LANES]`."""
    blocks = (dim + LANES - 1) // LANES
    for column in range(first, stop):
        d = column % blocks * LANES
        there, here = tensor + column // blocks * rows * dim + d, block + (column - first) * pitch * LANES
        for row in range(rows):
            if back:
                store(there + row * dim, load(here + row * LANES), dim - d)
            else:
                store(here + row * LANES, load(there + row * dim, dim - d))


@Kernel
def _contract(
    thread: Thread,
    out: Output,
    dots: Output,
    x: Reals,
    operand: Reals,
    other: Reals,
    weight: Reals,
    steps: Steps,
    n: Sizes,
) -> None:
    """Let `sums[r, f]` be the sum over i of `weight[r, f, i] * operand[i]`.

    `out[r]` sums `x[f] * sums[r, f]` over f, and `dots[f]`, if wanted, sums `other[r] * sums[r, f]` over r.
    """
    outer, stride = round_up(n.outer, TILE), n.inner * LANES
    xs, operands = new_reals(thread, _BLOCK * n.fields * LANES), new_reals(thread, _BLOCK * stride)
    outs, others = new_reals(thread, _BLOCK * outer * LANES), new_reals(thread, _BLOCK * outer * LANES)
    of_x, sums = new_reals(thread, _BLOCK * n.fields * LANES), new_reals(thread, 2 * TILE * LANES)
    own_first, own_stop = own_share(thread, 0, n.columns)
    together = _TILES if steps.row == 1 else 1
    for first in range(own_first, own_stop, _BLOCK):
        stop = min(first + _BLOCK, own_stop)
        _move_block(xs, x, n.fields, n.fields, n.dim, first, stop, False)
        _move_block(operands, operand, n.inner, n.inner, n.dim, first, stop, False)
        if address_of(dots):
            _move_block(others, other, n.outer, outer, n.dim, first, stop, False)
        for at in range(_BLOCK * outer * LANES):
            outs[at] = 0
        for at in range(_BLOCK * n.fields * LANES):
            of_x[at] = 0
        for r in range(0, outer, TILE):
            for column in range(0, stop - first, together):
                vectors = operands + column * stride
                for f in range(n.fields):
                    weights = weight + r // TILE * steps.tile + f * steps.field
                    one, two = new_tile(thread.zero), new_tile(thread.zero)
                    if together == 2:
                        for i in range(n.inner):
                            factors = weights + i * steps.inner
                            one = add_products(one, factors, 1, vectors + i * LANES, 0)
                            two = add_products(two, factors, 1, vectors + stride + i * LANES, 0)
                    else:
                        for i in range(n.inner):
                            one = add_products(
                                one, weights + i * steps.inner, steps.row, vectors + i * LANES, 0
                            )
                    store_tile(sums, LANES, one)
                    store_tile(sums + TILE * LANES, LANES, two)
                    for each in range(together):
                        rows = ((column + each) * outer + r) * LANES
                        field = ((column + each) * n.fields + f) * LANES
                        tile = sums + each * TILE * LANES
                        so_far = load_tile(outs + rows, LANES)
                        store_tile(outs + rows, LANES, add_products(so_far, load(xs + field), 0, tile, LANES))
                        total = load(of_x + field)
                        for row in range(min(TILE, n.outer - r) if address_of(dots) else 0):
                            total = fma(load(others + rows + row * LANES), load(tile + row * LANES), total)
                        store(of_x + field, total)
        _move_block(outs, out, n.outer, outer, n.dim, first, stop, True)
        if address_of(dots):
            _move_block(of_x, dots, n.fields, n.fields, n.dim, first, stop, True)


@Kernel
def _weight_backward(thread: Thread, out: Output, x: Reals, hidden: Reals, grad: Reals, n: Sizes) -> None:
    """Adds to `[F, H, O]`, padded to whole tiles. Threads own tiles of (f, h), and lanes run along o."""
    inner, outer = round_up(n.inner, TILE), round_up(n.outer, _TILES * LANES)
    xs, hiddens = new_reals(thread, _BLOCK * n.fields * LANES), new_reals(thread, _BLOCK * inner * LANES)
    grads, slopes = new_reals(thread, _BLOCK * outer * LANES), new_reals(thread, _BLOCK * LANES * outer)
    products, rows = new_reals(thread, _BLOCK * TILE * LANES), new_integers(thread, LANES)
    blocks = (n.dim + LANES - 1) // LANES
    first_tile, stop_tile = own_share(thread, 0, n.fields * inner // TILE)
    for first in range(0, n.columns, _BLOCK):
        stop = min(first + _BLOCK, n.columns)
        _move_block(xs, x, n.fields, n.fields, n.dim, first, stop, False)
        _move_block(hiddens, hidden, n.inner, inner, n.dim, first, stop, False)
        _move_block(grads, grad, n.outer, outer, n.dim, first, stop, False)
        # `slopes` is [O / (_TILES * LANES), _BLOCK, LANES of d, _TILES * LANES of o].
        for column in range(stop - first):
            for o in range(0, outer, LANES):
                for lane in range(LANES):
                    rows[lane] = address_of(grads + (column * outer + o + lane) * LANES)
                group, within = divmod(o, _TILES * LANES)
                corner = slopes + (group * _BLOCK + column) * LANES * _TILES * LANES + within
                transpose(corner, _TILES * LANES, rows, 0, LANES)
        for at in range(first_tile, stop_tile):
            f, h = divmod(at * TILE, inner)
            for column in range(stop - first):
                left = load(xs + (column * n.fields + f) * LANES)
                right = hiddens + (column * inner + h) * LANES
                tile = add_products(new_tile(thread.zero), left, 0, right, LANES)
                store_tile(products + column * TILE * LANES, LANES, tile)
            for o in range(0, outer, _TILES * LANES):
                sums = out + at * TILE * outer + o
                one, two = load_tile(sums, outer), load_tile(sums + (_TILES - 1) * LANES, outer)
                for column in range(stop - first):
                    factors = products + column * TILE * LANES
                    vectors = slopes + (o * _BLOCK + column * _TILES * LANES) * LANES
                    for d in range(min(n.dim - (first + column) % blocks * LANES, LANES)):
                        one = add_products(one, factors + d, LANES, vectors + d * _TILES * LANES, 0)
                        if _TILES == 2:
                            two = add_products(two, factors + d, LANES, vectors + (d * _TILES + 1) * LANES, 0)
                store_tile(sums + (_TILES - 1) * LANES, outer, two)
                store_tile(sums, outer, one)


def _rows(x: Embeddings) -> Tensor:
    if not isinstance(x, Lookup):
        return x.to(sum_dtype(x.dtype)).contiguous()
    rows = torch.empty(x.shape, dtype=sum_dtype(x.dtype), device=x.device)
    if rows.numel():
        dense.forward([rows], x)
    return rows


def _sizes(x: Tensor, weight: Tensor) -> tuple[int, Packed]:
    """The number of threads, and the `Sizes` for a weight of `[outer, F, inner]`."""
    (batch, _, dim), (outer, fields, inner) = x.shape, weight.shape
    columns = batch * -(-dim // LANES)
    return parts_for(columns * weight.numel()), pack(Sizes(columns, dim, fields, inner, outer))


def _run_contraction(
    out: Tensor, dots: Tensor | None, x: Tensor, operand: Tensor, other: Tensor | None, weight: Tensor
) -> None:
    (parts, sizes), spare = _sizes(x, weight), -len(weight) % TILE
    padded = functional.pad(weight, (0, 0, 0, 0, 0, spare)) if spare else weight
    tiles = padded.unflatten(0, (len(padded) // TILE, TILE)).permute(0, 2, 3, 1)
    if len(x) >= _BLOCK or tiles.dtype is not x.dtype:  # for fewer, the copy costs more than it saves
        tiles = tiles.to(x.dtype).contiguous()
    _contract(
        parts, x.dtype, out=out, dots=dots, x=x, operand=operand, other=other,
        weight=tiles.as_strided((min(tiles.numel(), 1),), (1,)), steps=pack(tiles.stride()), n=sizes,
    )  # fmt: skip


def forward(
    outputs: list[Tensor],
    x: Embeddings,
    hidden: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    options: tuple,
) -> None:
    out, rows = outputs[0], _rows(x)
    sums = out if out.dtype is rows.dtype else torch.empty_like(out, dtype=rows.dtype)
    _run_contraction(sums, None, rows, rows if hidden is None else hidden, None, weight)
    out.copy_(sums if bias is None else sums.add_(bias[:, None]))


def backward(
    grad: Tensor,
    outputs: list[Tensor],
    gradients: list[Any],
    x: Embeddings,
    hidden: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    options: tuple,
) -> None:
    of_x, of_hidden, of_weight, of_bias = gradients
    rows, (outer, fields, inner) = _rows(x), weight.shape
    grad, right = grad.to(rows.dtype).contiguous(), rows if hidden is None else hidden
    if of_x is not None or of_hidden is not None:
        of_left = torch.empty_like(rows)
        of_right = rows.new_empty(right.shape) if of_hidden is None else of_hidden
        _run_contraction(of_right, of_left, rows, grad, right, weight.permute(2, 1, 0))
        if of_x is not None:
            sender = Sender(of_x, x, rows.dtype)
            sender.add(of_left.add_(of_right) if hidden is None else of_left, slice(0, len(grad)))
            sender.finish()
    if of_weight is not None:
        parts, sizes = _sizes(rows, weight)
        sums = rows.new_zeros(fields, inner + -inner % TILE, outer + -outer % (_TILES * LANES))
        _weight_backward(parts, rows.dtype, out=sums, x=rows, hidden=right, grad=grad, n=sizes)
        of_weight.copy_(sums[:, :inner, :outer].permute(2, 0, 1))
    if of_bias is not None:
        of_bias.copy_(grad.sum((0, 2)))
