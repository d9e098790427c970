"""Higher-order FM. Level t of some fields is the sum over their sets of t, so level 0 is one.

A field's gradient joins the levels of the fields before it with those of the fields after it. The backward
first stores both at the borders between spans of fields, and then each span is a program of its own.
"""

# Tuples of registers grow in compile-time loops, where mypy fixes their length.
# mypy: disable-error-code="assignment"

import functools
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import HOFMOptions
from fastfm.kernels.gpu.gather import check_ids, load_rows
from fastfm.kernels.gpu.launch import Kernel, block_size, cdiv, even_share
from fastfm.kernels.gpu.scatter import Sink, close_sink, open_sink, send_rows
from fastfm.kernels.gpu.source import Source, Spec, batch_major, source_of
from fastfm.kernels.gpu.tiles import locate_tile
from fastfm.lookups.lookup import Lookup

_MAX_DEGREE = 32  # every level is a register
_REGISTERS = 128  # for a thread's rows and levels
_ROUNDS = 3


@dataclass(frozen=True, eq=False)
class Plan:
    degree: int
    span: int  # fields that are loaded together
    spans: int
    samples: int
    dims: int
    total: tl.dtype


@functools.cache
def _plan(spec: Spec, degree: int, most: int) -> Plan:
    """For one warp, whose threads take up to `most` columns each."""
    span = even_share(spec.fields, 4 if spec.has_bags or degree > 16 else 8)
    registers = (span + 3 * (degree - 1)) * (2 if spec.double else 1)
    columns = 32 * block_size(_REGISTERS // registers // 2 + 1, most)
    dims = block_size(spec.dim, 32)
    total = tl.float64 if spec.double else tl.float32
    return Plan(degree, span, max(cdiv(spec.fields, span), 1), min(columns // dims, 32), dims, total)


@triton.jit
def _no_fields(COUNT: tl.constexpr, P: tl.constexpr) -> tuple:
    levels = (tl.full((P.samples, P.dims), 1.0, P.total),)
    for _ in tl.static_range(1, COUNT):
        levels += (tl.zeros((P.samples, P.dims), P.total),)
    return levels


@triton.jit
def _with_field(levels: tl.tuple, rows: tl.tensor) -> tuple:
    grown = (levels[0],)
    for t in tl.static_range(1, len(levels)):
        grown += (levels[t] + rows * levels[t - 1],)
    return grown


@triton.jit
def _with_span(
    levels: tl.tuple,
    x: Source,
    batch: tl.tensor,
    sample: tl.tensor,
    span: tl.tensor,
    d: tl.tensor,
    P: tl.constexpr,
) -> tuple:
    for step in tl.static_range(P.span):  # so that their loads overlap
        levels = _with_field(levels, load_rows(x, batch, sample, span * P.span + step, 0, d))
    return levels


@triton.jit
def _border(sample: tl.tensor, span: tl.tensor, side: tl.tensor, t: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The row of `[B, spans - 1, 2, degree - 1, D]` with level t before a span (side 0) or after it (1)."""
    return ((sample * (P.spans - 1) + span + side - 1) * 2 + side) * (P.degree - 1) + t - 1


@Kernel
def _forward(out: tl.tensor, x: Source, batch: tl.int64, P: tl.constexpr) -> None:
    S: tl.constexpr = x.spec
    samples = tl.program_id(0).to(tl.int64) * P.samples + tl.arange(0, P.samples)
    total = tl.zeros((P.samples, P.dims), P.total)
    for first_d in range(0, S.dim, P.dims):
        d = first_d + tl.arange(0, P.dims)[None, :]
        levels = _no_fields(P.degree + 1, P)
        for span in range(P.spans):
            levels = _with_span(levels, x, batch, samples[:, None], span, d, P)
        total += levels[P.degree]
    tl.store(out + samples, tl.sum(total, 1), samples < batch)
    check_ids(x, batch, P.samples, 32)


@Kernel
def _fill_borders(borders: tl.tensor, x: Source, batch: tl.int64, P: tl.constexpr) -> None:
    """Of two programs, one walks up the spans and the other down."""
    S: tl.constexpr = x.spec
    sample, first, _, d = locate_tile(S, (S.fields + 1) // 2, P.samples, P.dims)
    side = (first > 0).to(tl.int32)
    levels = _no_fields(P.degree, P)
    for step in range(P.spans - 1):
        span = side * (P.spans - 1 - 2 * step) + step
        levels = _with_span(levels, x, batch, sample, span, d, P)
        for t in tl.static_range(1, P.degree):
            at = _border(sample, span + 1 - 2 * side, side, t, P) * S.dim + d
            tl.store(borders + at, levels[t], (sample < batch) & (d < S.dim))


@Kernel
def _backward(
    grad: tl.tensor,
    borders: tl.tensor,
    sink: Sink,
    x: Source,
    batch: tl.int64,
    GRAD_STRIDE: tl.constexpr,
    ROUNDS: tl.constexpr,
    P: tl.constexpr,
) -> None:
    S: tl.constexpr = x.spec
    sample, first, _, d = locate_tile(S, P.span, P.samples, P.dims)
    span, inside = first // P.span, (sample < batch) & (d < S.dim)
    before, beyond = _no_fields(1, P), _no_fields(1, P)
    for t in tl.static_range(1, P.degree):
        before += (tl.load(borders + _border(sample, span, 0, t, P) * S.dim + d, inside & (span > 0), 0.0),)
        at = _border(sample, span, 1, t, P) * S.dim + d
        beyond += (tl.load(borders + at, inside & (span < P.spans - 1), 0.0),)
    waiting = (load_rows(x, batch, sample, first, 0, d),)
    for step in tl.static_range(1, P.span):
        waiting += (load_rows(x, batch, sample, first + step, 0, d),)
    scale = tl.load(grad + sample * GRAD_STRIDE, sample < batch, 0.0).to(P.total)
    # The rows move up a place each turn, so that the code to send them is compiled once.
    for field in range(first, first + P.span):
        after, later = beyond, ()
        for step in tl.static_range(1, P.span):
            after = _with_field(after, waiting[step])
            later += (waiting[step],)
        others = after[P.degree - 1]
        for t in tl.static_range(1, P.degree):
            others += before[t] * after[P.degree - 1 - t]
        send_rows(sink, x, batch, sample, field, 0, d, scale * others, ROUNDS)
        before = _with_field(before, waiting[0])
        later += (tl.zeros((P.samples, P.dims), P.total),)
        waiting = later


def declines(x: Tensor | Lookup, options: HOFMOptions) -> str | None:
    return f"hofm's degree is above {_MAX_DEGREE}" if options.degree > _MAX_DEGREE else None


def forward(outputs: list[Tensor], x: Tensor | Lookup, options: HOFMOptions) -> None:
    source, spec = source_of(batch_major(x))
    batch, plan = outputs[0].shape[0], _plan(spec, options.degree, 4)
    _forward(
        cdiv(batch, plan.samples), out=outputs[0], x=source, batch=batch, P=plan, num_warps=1,
        registers=_REGISTERS,
    )  # fmt: skip


def _tiles(batch: int, spec: Spec, plan: Plan) -> int:
    return cdiv(batch, plan.samples) * cdiv(spec.dim, plan.dims)


def backward(
    grad: Tensor, outputs: list[Tensor], gradients: list[Any], x: Tensor | Lookup, options: HOFMOptions
) -> None:
    source, spec = source_of(batch_major(x))
    batch, walk, plan = grad.shape[0], _plan(spec, options.degree, 4), _plan(spec, options.degree, 8)
    borders = grad.new_empty(batch, plan.spans - 1, 2, plan.degree - 1, spec.dim, dtype=sum_dtype(x.dtype))
    if borders.numel():
        programs = 2 * _tiles(batch, spec, walk)
        _fill_borders(
            programs, borders=borders, x=source, batch=batch, P=walk, num_warps=1, registers=_REGISTERS
        )
    sink = open_sink(gradients[0], batch)
    programs = plan.spans * _tiles(batch, spec, plan)
    _backward(
        programs, grad=grad, borders=borders, sink=sink, x=source, batch=batch, GRAD_STRIDE=grad.stride(0),
        ROUNDS=_ROUNDS, P=plan, num_warps=1,
    )  # fmt: skip
    close_sink(sink, gradients[0])
