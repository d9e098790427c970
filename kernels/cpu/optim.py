"""Updating the rows that a sparse gradient names. Threads share out the distinct rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numba import float32, uint16
from torch import Tensor

from fastfm.common.checks import check_sparse_rows, sum_dtype
from fastfm.common.options import StepSettings
from fastfm.kernels.cpu.compiling import inlined
from fastfm.kernels.cpu.gather import load_stored, prefetch_row
from fastfm.kernels.cpu.launch import Integers, Kernel, Output, Reals, Thread, own_share, pack
from fastfm.kernels.cpu.noise import noise_from
from fastfm.kernels.cpu.sending import ENTRY_WORK, sum_by_row
from fastfm.kernels.cpu.source import BFLOAT16, REAL
from fastfm.kernels.cpu.threads import parts_for
from fastfm.kernels.cpu.vectors import (
    LANES,
    address_of,
    bitcast,
    bytes_in,
    convert,
    fma,
    load,
    pointer_to,
    splat,
    sqrt,
    store,
    sum_lanes,
    where,
)

SGD, ADAGRAD, ROWWISE, ADAM, FTRL = range(5)
RULES = {"sgd": SGD, "adagrad": ADAGRAD, "rowwise": ROWWISE, "adam": ADAM, "ftrl": FTRL}
_AHEAD = 16  # rows that are on their way from memory
_CPU = torch.device("cpu")


class Weights(NamedTuple):
    address: int
    storage: int
    is_whole: int  # the table itself, or else a copy of the touched rows
    roundings: int  # seeds bfloat16's


@inlined
def _round_stochastically(exact: Any, first_place: int, count: int) -> Any:
    """The twin of `fastfm.optim.plain`'s: add 16 bits of noise below bfloat16's last, then drop them."""
    bits = bitcast(convert(exact, float32)) + noise_from(first_place, count)
    return where(exact != exact, 0x7FC0, bits >> 16)


@inlined
def _gradient(totals: Reals, weight: Any, count: int, settings: StepSettings) -> Any:
    grad = load(totals, count) * settings.sign
    return fma(weight, settings.coupled_decay, grad) if settings.coupled_decay else grad


@inlined
def _follow_leader(weight: Any, pull: Any, square: Any, settings: StepSettings) -> tuple[Any, Any]:
    """The twin of `fastfm.optim.plain`'s: the new weight, and the new clipped z."""
    rate = splat(settings.lr, weight) / (sqrt(square) + (settings.eps + settings.lr * settings.l2))
    z = where(weight == 0, pull, pull - weight / rate)
    clipped = where(z > settings.l1, settings.l1, where(z < -settings.l1, -settings.l1, z))
    return where(z == clipped, 0, weight - rate * (pull - clipped)), clipped


@Kernel
def update_kernel(
    thread: Thread,
    weights: Weights,
    means: Output,
    squares: Output,
    rows: Integers,
    totals: Reals,
    distinct: int,
    width: int,
    rule: int,
    rate: float,
    settings: StepSettings,
) -> None:
    size = 2 if weights.storage == BFLOAT16 else bytes_in(totals)
    square_width = 1 if rule == ROWWISE else width
    first, stop = own_share(thread, 0, distinct)
    for at in range(first, stop):
        row, later = rows[at], rows[min(at + _AHEAD, stop - 1)]
        prefetch_row(weights.address + later * width * size, width * size - 1)
        if rule != SGD:
            prefetch_row(address_of(squares + later * square_width), square_width * bytes_in(squares) - 1)
        if rule in (ADAM, FTRL):
            prefetch_row(address_of(means + later * width), width * bytes_in(means) - 1)
        address, total = (
            weights.address + (row if weights.is_whole else at) * width * size,
            totals + at * width,
        )
        square = splat(thread.zero)
        if rule == ROWWISE:
            for d in range(0, width, LANES):
                weight = load_stored(address + d * size, width - d, weights.storage, totals)
                grad = _gradient(total + d, weight, width - d, settings)
                square = fma(grad, grad, square)
            squares[row] += sum_lanes(square) / width
            square = splat(squares[row])
        for d in range(0, width, LANES):
            place, count = row * width + d, width - d
            weight = load_stored(address + d * size, count, weights.storage, totals)
            grad = _gradient(total + d, weight, count, settings)
            if rule == ADAM:
                square, mean = load(squares + place, count), load(means + place, count)
                square = fma(grad * grad - square, 1 - settings.beta2, square)
                grad = fma(grad - mean, 1 - settings.beta1, mean)
                store(means + place, grad, count)
            elif rule in (ADAGRAD, FTRL):
                square = fma(grad, grad, load(squares + place, count))
            if rule in (ADAM, ADAGRAD, FTRL):
                store(squares + place, square, count)
            if rule == FTRL:
                weight, clipped = _follow_leader(weight, load(means + place, count) + grad, square, settings)
                store(means + place, clipped, count)
            else:
                if rule != SGD:
                    grad = grad / (sqrt(square) + settings.eps)
                weight = fma(grad, -rate, weight * (1 - settings.lr * settings.decoupled_decay))
            if weights.storage == BFLOAT16:
                store(
                    pointer_to(address, uint16) + d,
                    _round_stochastically(weight, place, weights.roundings),
                    count,
                )
            else:
                store(pointer_to(address, totals) + d, weight, count)


def _totals(table: Tensor, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The `[m]` touched rows, and their `[m, ...]` totals."""
    check_sparse_rows(rows, len(table))
    numbers = rows.numpy()
    if (numbers[1:] > numbers[:-1]).all():  # as this backend's own gradients are
        return rows.contiguous(), values
    return sum_by_row(rows, values.reshape(len(rows), table.shape[1:].numel()), len(table))


def summed(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    return _totals(table, rows, values)[1].to(sum_dtype(table.dtype))


def update(
    rule: str,
    table: Tensor,
    rows: Tensor,
    values: Tensor,
    moments: list[Tensor],
    step: Tensor,
    roundings: Tensor | None,
    settings_on: Callable[[torch.device], Tensor],
) -> None:
    settings = StepSettings(*settings_on(_CPU).tolist())
    rows, totals = _totals(table, rows, values)
    weights, width = table if table.is_contiguous() else table[rows].contiguous(), table.shape[1:].numel()
    storage, count = (REAL, 0) if roundings is None else (BFLOAT16, int(roundings))
    means, squares = (None, None, *moments)[-2:]
    update_kernel(
        parts_for(len(rows) * (width + 4 * ENTRY_WORK)),
        sum_dtype(table.dtype),
        weights=pack(Weights(weights.data_ptr(), storage, weights is table, count)),
        means=means,
        squares=squares,
        rows=rows,
        totals=totals,
        distinct=len(rows),
        width=width,
        rule=RULES[rule],
        rate=settings.rate(step.add_(1).item()),
        settings=pack(settings),
    )
    if weights is not table:
        table[rows] = weights
