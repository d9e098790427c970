"""FM and bi-interaction.

The sum over fields is kept in two parts: `peak`, the term of largest magnitude, and `rest`. The
gradient of field i is the sum of the others, `rest + (peak - x_i)`, which cancels nothing that matters
however large one field is. So the backward is elementwise, and needs `[B, 2, D]` from the forward.
"""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastfm.common.options import FMOptions
from fastfm.kernels.gpu import linear as linear_term
from fastfm.kernels.gpu.gather import check_ids, load_rows
from fastfm.kernels.gpu.launch import Kernel, block_size, cdiv, even_share
from fastfm.kernels.gpu.linear import first_order
from fastfm.kernels.gpu.scatter import Sink, close_sink, open_sink, send_rows
from fastfm.kernels.gpu.source import Source, Spec, batch_major, optional_source, source_of
from fastfm.kernels.gpu.tiles import EXTRA_SCALAR_ROUNDS, field_tiles, locate_tile
from fastfm.lookups.lookup import Lookup

_REGISTERS = 96  # room for the forward's unrolled loads to be in flight together


@triton.jit
def _merge(
    peak: tl.tensor,
    rest: tl.tensor,
    pairs: tl.tensor,
    other_peak: tl.tensor,
    other_rest: tl.tensor,
    other_pairs: tl.tensor,
) -> tuple:
    """Join two sets of fields: the new pairs are one field from each."""
    pairs += other_pairs + (peak + rest) * (other_peak + other_rest)
    # Symmetric even for peaks of p and -p, so that threads which hold one sum agree on it.
    swap = tl.where(other_peak == -peak, other_peak > peak, tl.abs(other_peak) > tl.abs(peak))
    return tl.where(swap, other_peak, peak), rest + other_rest + tl.where(swap, peak, other_peak), pairs


@Kernel
def _forward(
    out: tl.tensor,
    sums: tl.tensor,
    x: Source,
    linear: Source,
    batch: tl.int64,
    PER_DIM: tl.constexpr,
    SAMPLES: tl.constexpr,
    LANES: tl.constexpr,
    DIMS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    S: tl.constexpr = x.spec
    FLOAT: tl.constexpr = tl.float64 if S.double else tl.float32
    first_sample = tl.program_id(0).to(tl.int64) * SAMPLES
    samples = first_sample + tl.arange(0, SAMPLES)
    sample = samples[:, None]
    total = tl.zeros((SAMPLES, DIMS), FLOAT)
    for first_d in range(0, S.dim, DIMS):
        d = first_d + tl.arange(0, DIMS)
        zero = tl.full((LANES, SAMPLES, DIMS), -0.0, FLOAT)  # the compiler drops additions of -0.0
        peak, rest, pairs = zero, zero, zero
        for first in range(0, S.fields, LANES * UNROLL):
            for step in tl.static_range(UNROLL):  # so that their loads overlap
                field = first + step * LANES + tl.arange(0, LANES)[:, None, None]
                rows = load_rows(x, batch, samples[None, :, None], field, 0, d[None, None, :])
                peak, rest, pairs = _merge(peak, rest, pairs, rows, zero, zero)
        peaks, rests, products = tl.reduce((peak, rest, pairs), 0, _merge)
        inside = (sample < batch) & (d[None, :] < S.dim)
        if sums is not None:
            tl.store(sums + sample * 2 * S.dim + d[None, :], peaks, inside)
            tl.store(sums + (sample * 2 + 1) * S.dim + d[None, :], rests, inside)
        if PER_DIM:
            tl.store(out + sample * S.dim + d[None, :], products, inside)
        total += products
    if not PER_DIM:
        result = tl.sum(total, 1)
        if linear.data is not None:
            result += first_order(linear, batch, first_sample, SAMPLES, 32 // SAMPLES)
        tl.store(out + samples, result, samples < batch)
    check_ids(x, batch, SAMPLES, 32)
    check_ids(linear, batch, SAMPLES, 32)


@Kernel
def _backward(
    grad: tl.tensor,
    sums: tl.tensor,
    sink: Sink,
    x: Source,
    linear_sink: Sink,
    linear: Source,
    batch: tl.int64,
    span: tl.int32,
    GRAD_STRIDE: tl.constexpr,
    GRAD_D_STRIDE: tl.constexpr,
    SAMPLES: tl.constexpr,
    DIMS: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    S: tl.constexpr = x.spec
    LINEAR_ROUNDS: tl.constexpr = ROUNDS + (EXTRA_SCALAR_ROUNDS if DIMS > 1 else 0)
    sample, first, _, d = locate_tile(S, span, SAMPLES, DIMS)
    inside = (sample < batch) & (d < S.dim)
    peak = tl.load(sums + sample * 2 * S.dim + d, inside, 0.0)
    rest = tl.load(sums + (sample * 2 + 1) * S.dim + d, inside, 0.0)
    if GRAD_D_STRIDE:
        scale = tl.load(grad + sample * GRAD_STRIDE + d.to(tl.int64) * GRAD_D_STRIDE, inside, 0.0).to(
            peak.dtype
        )
    else:
        scale = tl.load(grad + sample * GRAD_STRIDE, sample < batch, 0.0).to(peak.dtype)
    for field in range(first, first + span):
        rows = load_rows(x, batch, sample, field, 0, d)
        others = tl.where(rows == peak, rest, rest + (peak - rows))
        send_rows(sink, x, batch, sample, field, 0, d, scale * others, ROUNDS)
        if linear_sink.mode != "none":
            first_d = tl.min(d, 1, keep_dims=True)  # only the first chunk of d holds d = 0
            send_rows(linear_sink, linear, batch, sample, field, 0, first_d, scale, LINEAR_ROUNDS)


@functools.cache
def _forward_blocks(spec: Spec) -> tuple[int, int, int, int]:
    """SAMPLES, LANES (fields read side by side), DIMS and UNROLL.

    They fill one warp: across several, Triton would spread the lanes, and sum them through shared memory.
    """
    dims = block_size(spec.dim, 128)
    lanes = min(block_size(spec.fields, 4), 128 // dims)
    return (
        min(128 // (lanes * dims), 32),
        lanes,
        dims,
        1 if spec.has_bags else even_share(cdiv(spec.fields, lanes), 10),
    )


def forward(outputs: list[Tensor], x: Tensor | Lookup, linear: Lookup | None, options: FMOptions) -> None:
    source, spec = source_of(batch_major(x))
    out, sums = outputs if len(outputs) == 2 else (outputs[0], None)
    batch, (samples, lanes, dims, unroll) = out.shape[0], _forward_blocks(spec)
    _forward(
        cdiv(batch, samples), out=out, sums=sums, x=source, linear=optional_source(linear), batch=batch,
        PER_DIM=options.per_dim, SAMPLES=samples, LANES=lanes, DIMS=dims, UNROLL=unroll, num_warps=1,
        registers=_REGISTERS,
    )  # fmt: skip


def backward(
    grad: Tensor,
    outputs: list[Tensor],
    gradients: list[Any],
    x: Tensor | Lookup,
    linear: Lookup | None,
    options: FMOptions,
) -> None:
    x_gradient, linear_gradient = gradients
    if linear is not None and (x_gradient is None or linear.shape[1] != x.shape[1]):
        linear_term.backward(grad, linear_gradient, linear)  # it cannot ride along with x's fields
        linear_gradient = None
    if x_gradient is None:
        return
    source, spec = source_of(batch_major(x))
    grad, batch = batch_major(grad), grad.shape[0]
    sink, linear_sink = open_sink(x_gradient, batch), open_sink(linear_gradient, batch)
    tiles = field_tiles(spec, batch)
    _backward(
        tiles.programs, grad=grad, sums=outputs[1], sink=sink, x=source, linear_sink=linear_sink,
        linear=optional_source(linear), batch=batch, span=tiles.span, GRAD_STRIDE=grad.stride(0),
        GRAD_D_STRIDE=grad.stride(1) if options.per_dim else 0, SAMPLES=tiles.samples, DIMS=tiles.dims,
        ROUNDS=tiles.rounds, num_warps=tiles.warps,
    )  # fmt: skip
    close_sink(sink, x_gradient)
    close_sink(linear_sink, linear_gradient)
