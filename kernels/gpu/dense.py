"""The gather alone, and the scatter alone."""

from typing import Any

import triton.language as tl
from torch import Tensor

from fastfm.gradients.tables import TableGradients
from fastfm.kernels.gpu import bags
from fastfm.kernels.gpu.gather import check_ids, load_rows
from fastfm.kernels.gpu.launch import Kernel, block_size, cdiv
from fastfm.kernels.gpu.scatter import Sink, close_sink, open_sink, send_rows
from fastfm.kernels.gpu.source import Source, batch_major, source_of
from fastfm.kernels.gpu.tiles import field_tiles, locate_tile
from fastfm.lookups.lookup import Lookup


@Kernel
def _gather(out: tl.tensor, x: Source, batch: tl.int64, ROWS: tl.constexpr, DIMS: tl.constexpr) -> None:
    S: tl.constexpr = x.spec
    # One 64-bit division per program; the rest are small.
    PER_SAMPLE: tl.constexpr = S.fields * S.partners
    first = tl.program_id(0).to(tl.int64) * ROWS
    row = tl.arange(0, ROWS)[:, None]
    local = (first % PER_SAMPLE).to(tl.int32) + row
    sample = first // PER_SAMPLE + local // PER_SAMPLE
    field, partner = local % PER_SAMPLE // S.partners, local % S.partners
    for first_d in range(0, S.dim, DIMS):
        d = first_d + tl.arange(0, DIMS)[None, :]
        rows = load_rows(x, batch, sample, field, partner, d)
        tl.store(out + (first + row) * S.dim + d, rows, (sample < batch) & (d < S.dim))
    check_ids(x, batch, ROWS // PER_SAMPLE + 1, 128)


@Kernel
def _scatter(
    grad: Source,
    sink: Sink,
    x: Source,
    batch: tl.int64,
    span: tl.int32,
    SAMPLES: tl.constexpr,
    DIMS: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    sample, first, partner, d = locate_tile(x.spec, span, SAMPLES, DIMS)
    for field in range(first, first + span):
        rows = load_rows(grad, batch, sample, field, partner, d)
        send_rows(sink, x, batch, sample, field, partner, d, rows, ROUNDS)


def forward(outputs: list[Tensor], x: Lookup, options: tuple = ()) -> None:
    if isinstance(x, Lookup) and x.offsets is not None:
        return bags.pool(outputs[0], x)
    source, spec = source_of(batch_major(x))
    batch, dims = outputs[0].shape[0], block_size(spec.dim, 128)
    rows = min(2048 // dims, 512)
    _gather(
        cdiv(batch * spec.fields * spec.partners, rows), out=outputs[0], x=source, batch=batch, ROWS=rows,
        DIMS=dims,
    )  # fmt: skip


def scatter(
    grad: Tensor, gradient: Tensor | TableGradients, x: Tensor | Lookup, first_sample: int = 0
) -> None:
    """Send `grad` to `gradient`, where `x` holds its samples from `first_sample` on."""
    source, spec = source_of(batch_major(x))
    batch = grad.shape[0]
    sink, tiles = open_sink(gradient, batch, first_sample), field_tiles(spec, batch)
    grad_source = source_of(batch_major(grad))[0]
    _scatter(
        tiles.programs, grad=grad_source, sink=sink, x=source, batch=batch, span=tiles.span,
        SAMPLES=tiles.samples, DIMS=tiles.dims, ROUNDS=tiles.rounds, num_warps=tiles.warps,
    )  # fmt: skip
    close_sink(sink, gradient, first_sample)


def backward(grad: Tensor, outputs: list[Tensor], gradients: list[Any], x: Lookup, options: tuple) -> None:
    (bags.scatter if isinstance(x, Lookup) and x.offsets is not None else scatter)(grad, gradients[0], x)
