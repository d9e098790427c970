"""`conv_topk` on many channels: gather, convolution on tensor cores, selection and activation in one kernel.

A program owns the columns of some places (sample, d) and some filters. A chunk of their positions is one
matrix product, `[positions x places, taps x channels] @ [taps x channels, filters]`. Its result is cut into
a tensor for each position, and offered to the selection.
"""

# Tuples of registers grow in compile-time loops, where mypy fixes their length.
# mypy: disable-error-code="assignment"

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfm.common.options import ConvOptions
from fastfm.kernels.gpu.gather import check_ids, load_rows
from fastfm.kernels.gpu.launch import Kernel, block_size, cdiv
from fastfm.kernels.gpu.selection import (
    Selection,
    max_k,
    nothing_selected,
    offer,
    plan_selection,
    store_selected,
)
from fastfm.kernels.gpu.source import Source, image_source
from fastfm.kernels.gpu.tensor_cores import (
    Arithmetic,
    add_product,
    arithmetic,
    convolutions_allow_tf32,
    has_tf32,
    split,
    unbiased,
)
from fastfm.kernels.gpu.weight_tiles import pack
from fastfm.lookups.lookup import Lookup

SHARED_BYTES = 2**16  # that any GPU gives a program
_MAX_REACH = 24  # rows from the first tap to the last, which the backward holds in registers
_MAX_HEIGHT = 8  # the weight's gradient has a tile of sums for each tap
_MAX_LENGTH = 1024  # a program walks its columns alone
_MAX_STRIDE = 8  # the backward multiplies the zeros between positions
_MAX_WEIGHTS = 2**24  # so that offsets into padded, split weights fit 32 bits


@dataclass(frozen=True, eq=False)
class Layer:
    filters: int
    height: int
    top: int
    length: int
    stride: int
    dilation: int


@dataclass(frozen=True, eq=False)
class Plan(Arithmetic):
    """Tiles of `chunk` rows at each of `places` places, and tiles `[inner, columns]` of a tap's weights."""

    chunk: int
    places: int
    inner: int
    columns: int
    warps: int
    vector: int = 4  # places in one load or store of the image
    stages: int = 1  # tiles in flight
    registers: int | None = None


@functools.cache
def layer_of(shape: torch.Size, options: ConvOptions) -> Layer:
    return Layer(shape[0], shape[2], options.top, options.length, options.stride, options.dilation)


def holds(x: Tensor | Lookup, weight: Tensor, options: ConvOptions) -> bool:
    """Whether tensor cores take the layer, and registers its selection and the backward's window and sums."""
    height = weight.shape[2]
    return (
        has_tf32()
        and torch.float64 not in (x.dtype, weight.dtype)
        and options.k <= max_k(False)
        and options.length <= _MAX_LENGTH
        and options.stride <= _MAX_STRIDE
        and height <= _MAX_HEIGHT
        and (height - 1) * options.dilation <= _MAX_REACH
        and weight.numel() <= _MAX_WEIGHTS
    )


def chunk_for(rows: int) -> int:
    """16 rows, or 8 where that pads less."""
    return 8 if -rows % 16 >= 8 else 16


@functools.cache
def _plan(
    shape: torch.Size, options: ConvOptions, dtype: torch.dtype, tf32: bool, is_lookup: bool
) -> tuple[Plan, Selection]:
    products = arithmetic(dtype, tf32)
    parts, k = products[3], options.k
    chunk = chunk_for(options.length) if k <= 8 else 8
    # A column takes two registers for each value selected, and those of 256 threads must hold them all.
    per_thread = 4 if k <= 13 else 2 if k <= 28 else 1
    places = 128 // chunk
    columns = block_size(shape[0], per_thread * 256 // places, 16)
    inner = block_size(shape[1], 32, 16)
    # Two tiles of each operand wait while a third is multiplied. A lookup's ids would have to wait too.
    tile_bytes = inner * (128 * dtype.itemsize + columns * (6 if parts > 1 else dtype.itemsize))
    stages = 1 if is_lookup else 3 if 2 * tile_bytes <= SHARED_BYTES else 2
    # Each tap reads the image again, and copies of 16 bytes would bypass the L1 cache.
    vector = 8 // dtype.itemsize
    # With two programs on a multiprocessor, one selects while the other multiplies.
    registers = 128 if k <= 3 and parts == 1 and not is_lookup else None
    plan = Plan(*products, chunk, places, inner, columns, 8, vector, stages, registers)
    return plan, plan_selection(k, options.length, options.by_position, False, chunk=chunk)


@triton.jit
def load_weights(packed: tl.tensor, tile: tl.tensor, P: tl.constexpr) -> tuple:
    """The parts of one of `pack`'s tiles, each `[inner, columns]`."""
    within = tl.arange(0, P.inner)[:, None] + tl.arange(0, P.columns)[None, :] * P.inner
    parts = ()
    for part in tl.static_range(P.parts):
        parts += (tl.load(packed + (tile * P.parts + part) * (P.inner * P.columns) + within),)
    return parts


@triton.jit
def locate(
    group: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr, P: tl.constexpr, VECTOR: tl.constexpr = 1
) -> tuple:
    """The row, the sample and the d along an axis of `ROWS x places`, for a group of places.

    Loads and stores take up to `VECTOR` places at once. With one, a tensor keeps the selection's layout.
    """
    RUN: tl.constexpr = min(DIM & -DIM, VECTOR)
    first, lane = group * P.places, tl.arange(0, ROWS * P.places)
    local = (first % DIM).to(tl.int32) + lane % P.places
    sample = tl.max_constancy(first // DIM + local // DIM, RUN)
    return lane // P.places, sample, tl.max_contiguous(tl.multiple_of(local % DIM, RUN), RUN)


@triton.jit
def _by_position(total: tl.tensor, P: tl.constexpr) -> tuple:
    """`[chunk x places, filters]` as a tensor `[filters x places]` for each position."""
    COLUMNS: tl.constexpr = P.columns * P.places
    pieces = (total.reshape(P.chunk, P.places, P.columns).permute(2, 1, 0).reshape(COLUMNS * P.chunk),)
    for _ in tl.static_range(3 if P.chunk == 8 else 4):
        evens, odds = (), ()
        for i in tl.static_range(len(pieces)):
            even, odd = pieces[i].reshape(pieces[i].numel // 2, 2).split()
            evens += (even,)
            odds += (odd,)
        pieces = evens + odds
    return pieces


@Kernel
def _forward(
    out: tl.tensor,
    positions: tl.tensor,
    x: Source,
    packed: tl.tensor,
    bias: tl.tensor,
    batch: tl.int64,
    ACTIVATION: tl.constexpr,
    L: tl.constexpr,
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    S: tl.constexpr = x.spec
    ACROSS: tl.constexpr = (L.filters + P.columns - 1) // P.columns
    STEPS: tl.constexpr = (S.partners + P.inner - 1) // P.inner * L.height
    # Filters vary fastest, so that the programs in flight read the same samples.
    group, across = (tl.program_id(0) // ACROSS).to(tl.int64), tl.program_id(0) % ACROSS
    row, sample, d = locate(group, P.chunk, S.dim, P, P.vector)
    keys, ties = nothing_selected(P.columns * P.places, T)
    for first in range(0, L.length, P.chunk):
        total = tl.zeros((P.chunk * P.places, P.columns), P.total)
        for step in tl.range(STEPS, num_stages=P.stages):
            field = (row + first) * L.stride + step % L.height * L.dilation - L.top
            channel = tl.arange(0, P.inner) + step // L.height * P.inner
            image = load_rows(x, batch, sample[:, None], field[:, None], channel[None, :], d[:, None])
            weights = load_weights(packed, across * STEPS + step, P)
            # Arithmetic sends the image through registers, which spares it a transposition on Hopper.
            total = add_product(split(unbiased(image, P), P), weights, total, P)
        if bias is not None:
            lane = across * P.columns + tl.arange(0, P.columns)[None, :]
            total += tl.load(bias + lane, lane < L.filters, 0.0).to(P.total)
        keys, ties = offer(keys, ties, _by_position(total, P), first, L.length, T)
    filter_, sample, d = locate(group, P.columns, S.dim, P)
    filter_ += across * P.columns
    at, live = (sample * L.filters + filter_) * T.k * S.dim + d, (sample < batch) & (filter_ < L.filters)
    store_selected(out, positions, at, S.dim, live, keys, ties, None, ACTIVATION, T)
    check_ids(x, batch, P.places // S.dim + 1, 32 * P.warps)


def forward(
    outputs: list[Tensor], x: Tensor | Lookup, weight: Tensor, bias: Tensor | None, options: ConvOptions
) -> None:
    source, spec = image_source(x)
    out, positions = outputs if len(outputs) == 2 else (outputs[0], None)
    # Operands stay in half precision only where that rounds nothing.
    exact = weight.dtype == x.dtype and source.scales is None and not spec.has_bags
    dtype = x.dtype if exact else torch.float32
    plan, selection = _plan(weight.shape, options, dtype, convolutions_allow_tf32(), isinstance(x, Lookup))
    batch = out.shape[0]
    _forward(
        cdiv(batch * spec.dim, plan.places) * cdiv(len(weight), plan.columns), out=out, positions=positions,
        x=source, packed=pack(weight[..., 0].transpose(1, 2), plan),
        bias=None if bias is None else bias.contiguous(), batch=batch, ACTIVATION=options.activation,
        L=layer_of(weight.shape, options), P=plan, T=selection, num_warps=plan.warps,
        registers=plan.registers,
    )  # fmt: skip
