"""k-max pooling of `[outer, length, inner]`."""

from typing import Any

from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import PoolOptions
from fastfm.kernels.cpu.activation import ACTIVATIONS
from fastfm.kernels.cpu.compiling import inlined
from fastfm.kernels.cpu.launch import Kernel
from fastfm.kernels.cpu.selection import (
    Selection,
    declines_selection,
    new_wires,
    plan_selection,
    select,
    unselect,
)
from fastfm.kernels.cpu.threads import parts_for
from fastfm.kernels.cpu.vectors import LANES, address_of, pointer_to, prefetch
from fastfm.kernels.cpu.workspace import Output, Positions, Reals, Thread, new_integers, new_reals, own_share


@Kernel
def _select(
    thread: Thread, out: Output, positions: Positions, x: Reals, outer: int, inner: int, plan: Selection
) -> None:
    wires, k, length = new_wires(thread, plan), plan.k, plan.length
    if 2 * inner > LANES:
        blocks = (inner + LANES - 1) // LANES
        first, stop = own_share(thread, 0, outer * blocks)
        for block in range(first, stop):
            row, d = block // blocks, block % blocks * LANES
            at = row * k * inner + d
            saved = positions + at if address_of(positions) else positions
            select(
                plan,
                wires,
                x + row * length * inner + d,
                inner,
                min(inner - d, LANES),
                out + at,
                saved,
                inner,
            )
        return
    # Too few columns lie side by side to fill a vector, so those of several rows are copied together.
    columns, values = new_reals(thread, length * LANES), new_reals(thread, k * LANES)
    places, rows = pointer_to(address_of(new_integers(thread, k * LANES)), positions), LANES // inner
    first, stop = own_share(thread, 0, (outer + rows - 1) // rows)
    for block in range(first, stop):
        lanes = min(rows, outer - block * rows) * inner
        for lane in range(lanes):
            start = (block * rows + lane // inner) * length * inner + lane % inner
            _copy(columns + lane, LANES, x + start, inner, length)
        select(plan, wires, columns, LANES, lanes, values, places, LANES)
        for lane in range(lanes):
            start = (block * rows + lane // inner) * k * inner + lane % inner
            _copy(out + start, inner, values + lane, LANES, k)
            _copy(positions + start, inner, places + lane, LANES, k if address_of(positions) else 0)


@inlined
def _copy(target: Any, target_step: int, source: Any, source_step: int, count: int) -> None:
    for at in range(count):
        target[at * target_step] = source[at * source_step]


@Kernel
def _put_back(
    thread: Thread,
    out: Output,
    grad: Reals,
    result: Reals,
    positions: Positions,
    outer: int,
    length: int,
    inner: int,
    k: int,
    activation: int,
) -> None:
    spare = new_reals(thread, k * LANES)
    first, stop = own_share(thread, 0, outer)
    for row in range(first, stop):
        columns = out + row * length * inner
        for at in range(length * inner):
            columns[at] = thread.zero
        for d in range(0, inner, LANES):
            for position in range(length):
                prefetch(address_of(columns + (length + position) * inner + d))
            at, lanes = row * k * inner + d, min(inner - d, LANES)
            unselect(
                columns + d, inner, lanes, grad + at, result + at, positions + at, inner, k, activation, spare
            )


def select_columns(
    out: Tensor, positions: Tensor | None, x: Tensor, by_position: bool, activation: str | None = None
) -> None:
    outer, length, inner = x.shape
    plan = plan_selection(out.shape[1], length, by_position, ACTIVATIONS[activation])
    parts = parts_for(8 * x.numel())
    _select(parts, sum_dtype(x.dtype), out=out, positions=positions, x=x, outer=outer, inner=inner, plan=plan)


def put_back(
    out: Tensor, grad: Tensor, result: Tensor | None, positions: Tensor, activation: str | None = None
) -> None:
    """Fill `out` with the gradient of `select_columns`' input."""
    outer, length, inner = out.shape
    _put_back(
        parts_for(2 * out.numel()),
        sum_dtype(out.dtype),
        out=out,
        grad=grad,
        result=result,
        positions=positions.contiguous(),
        outer=outer,
        length=length,
        inner=inner,
        k=grad.shape[1],
        activation=ACTIVATIONS[activation],
    )


def declines(x: Tensor, options: PoolOptions) -> str | None:
    return declines_selection(options.k, x.shape[1]) if x.is_floating_point() else f"it takes no {x.dtype}"


def forward(outputs: list[Tensor], x: Tensor, options: PoolOptions) -> None:
    select_columns(outputs[0], outputs[1] if len(outputs) == 2 else None, x, options.by_position)


def backward(
    grad: Tensor, outputs: list[Tensor], gradients: list[Any], x: Tensor, options: PoolOptions
) -> None:
    put_back(gradients[0], grad, None, outputs[1])
