"""Updating the rows that a sparse gradient names, with no sort and no wait for the host.

Three launches, so that each sees all that the one before wrote:

    claim    entries copy their gradients to `sums` and write their positions to `owner[row]`; any one wins
    merge    the others add theirs to the winner's
    update   winners apply the total

`owner` is only read where this step wrote it, so it is never cleared.
"""

import weakref
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from fastfm.checks import sum_dtype
from fastfm.kernels.duplicates import combine_duplicates
from fastfm.kernels.launch import Kernel, block_size, cdiv

_MERGE_TILE, _UPDATE_TILE, _MAX_ENTRIES, _MAX_COLUMNS = 2048, 1024, 256, 128
_ROUNDS = 3


class _Scratch(NamedTuple):
    owner: Tensor  # [V] int32
    # Blank entries stand for padding (see fastfm.scatter): -0.0, or on row 0 either zero, as coalescing
    # loses the sign. 0: every entry is blank; 1: those of row 0 are; 2: row 0 is touched.
    reach: Tensor
    rate: Tensor  # this step's learning rate, with its corrections


_scratch: weakref.WeakKeyDictionary[torch.UntypedStorage, _Scratch] = weakref.WeakKeyDictionary()


@triton.jit
def _entries(rows: tl.tensor, count: tl.tensor, table_rows: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """This block's positions, their rows, and which of them lie in the table; each `[BLOCK, 1]`."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row = tl.load(rows + at, at < count, -1)
    valid = (row >= 0) & (row < table_rows)
    tl.device_assert(valid | (at >= count), "fastfm: a sparse gradient names a row outside its table")
    return at, tl.where(valid, row, 0), valid


@Kernel
def _claim(
    rows: tl.tensor,
    values: tl.tensor,
    sums: tl.tensor,
    marks: tl.tensor,
    owner: tl.tensor,
    reach: tl.tensor,
    count: tl.int64,
    table_rows: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    at, row, valid = _entries(rows, count, table_rows, BLOCK)
    kept, level = valid, 0
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = valid & (column < WIDTH)
        grad = tl.load(values + at * WIDTH + column, inside, 0.0).to(sums.dtype.element_ty)
        blank = (grad == 0) & ((row == 0) | (grad.to(tl.float32).to(tl.int32, bitcast=True) < 0))
        level = tl.maximum(level, tl.max(tl.where(inside & ~blank, tl.where(row == 0, 2, 1), 0)))
        grad, kept = combine_duplicates(row, grad, valid, ROUNDS)
        tl.store(sums + at * WIDTH + column, grad, inside & kept)
    tl.store(owner + row, at.to(tl.int32), kept)
    tl.store(marks + at, (2 * level + kept.to(tl.int32)).to(tl.int8), valid)
    tl.store(reach, 0, tl.program_id(0) == 0)


@Kernel
def _merge(
    rows: tl.tensor,
    sums: tl.tensor,
    marks: tl.tensor,
    owner: tl.tensor,
    reach: tl.tensor,
    rate: tl.tensor,
    step: tl.tensor,
    settings: tl.tensor,
    count: tl.int64,
    table_rows: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at, row, valid = _entries(rows, count, table_rows, BLOCK)
    mark = tl.load(marks + at, valid, 0).to(tl.int32)
    kept = (mark & 1) != 0
    winner = tl.load(owner + row, kept, 0).to(tl.int64)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        lost = kept & (winner != at) & (column < WIDTH)
        grad = tl.load(sums + at * WIDTH + column, lost, 0.0)
        tl.atomic_add(sums + winner * WIDTH + column, grad, lost, sem="relaxed")
    if step is not None:
        tl.atomic_max(reach, tl.max(mark) >> 1, sem="relaxed")
        if tl.program_id(0) == 0:
            steps = (tl.atomic_add(step, 1.0, sem="relaxed") + 1).to(tl.float64)
            lr = tl.load(settings) / (1 + (steps - 1) * tl.load(settings + 5))
            first, second = _power(tl.load(settings + 6), steps), _power(tl.load(settings + 7), steps)
            tl.store(rate, lr * tl.sqrt(1 - second) / (1 - first))


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.where(base > 0, tl.exp(exponent * tl.log(tl.where(base > 0, base, 1))), 0)


@triton.jit
def _round_stochastically(exact: tl.tensor, place: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The twin of the fallback's: add 16 bits of noise below bfloat16's last, then drop them."""
    noise = (place * 0x2C1B3C6D + count * 0x61C88647).to(tl.int32)
    noise = (noise ^ (noise >> 15)) * 0x297A2D39
    noise = (noise ^ (noise >> 15)) * 0x2C1B3C6D
    bits = (exact.to(tl.int32, bitcast=True) + ((noise >> 16) & 0xFFFF)) & -0x10000
    return tl.where(exact != exact, exact, bits.to(tl.float32, bitcast=True))


@triton.jit
def _read(
    table: tl.tensor,
    sums: tl.tensor,
    settings: tl.tensor,
    at: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
    INNER: tl.constexpr,
    STRIDE0: tl.constexpr,
    STRIDE1: tl.constexpr,
    STRIDE2: tl.constexpr,
) -> tuple:
    """Pointers to the weights, the weights, and their gradients with sign and weight decay."""
    if INNER == WIDTH:
        pointers = table + row * STRIDE0 + column.to(tl.int64) * STRIDE2
    else:
        pointers = table + row * STRIDE0 + (column // INNER).to(tl.int64) * STRIDE1
        pointers += (column % INNER).to(tl.int64) * STRIDE2
    grad = tl.load(sums + at * WIDTH + column, mask, 0.0)
    weight = tl.load(pointers, mask, 0.0).to(grad.dtype)
    sign, decay = tl.load(settings + 1).to(grad.dtype), tl.load(settings + 2).to(grad.dtype)
    return pointers, weight, sign * grad + tl.where(decay != 0, decay * weight, 0.0)


@Kernel
def _update(
    rows: tl.tensor,
    sums: tl.tensor,
    owner: tl.tensor,
    reach: tl.tensor,
    rate: tl.tensor,
    settings: tl.tensor,
    table: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    roundings: tl.tensor,
    count: tl.int64,
    table_rows: tl.int64,
    RULE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    INNER: tl.constexpr,
    STRIDE0: tl.constexpr,
    STRIDE1: tl.constexpr,
    STRIDE2: tl.constexpr,
) -> None:
    dtype: tl.constexpr = sums.dtype.element_ty
    at, row, valid = _entries(rows, count, table_rows, BLOCK)
    won = valid & (tl.load(owner + row, valid, -1) == at) & (tl.load(reach) > (row == 0).to(tl.int32))
    lr, eps = tl.load(rate).to(dtype), tl.load(settings + 4).to(dtype)
    shrink = (1 - tl.load(settings) * tl.load(settings + 3)).to(dtype)
    if RULE == "rowwise":
        total = tl.load(squares + row, won, 1.0)
        for start in range(0, WIDTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            mask = won & (column < WIDTH)
            grad = _read(
                table, sums, settings, at, row, column, mask, WIDTH, INNER, STRIDE0, STRIDE1, STRIDE2
            )[2]
            total += tl.sum(grad * grad, 1, keep_dims=True) / WIDTH
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        mask, place = won & (column < WIDTH), row * WIDTH + column
        pointers, weight, grad = _read(
            table, sums, settings, at, row, column, mask, WIDTH, INNER, STRIDE0, STRIDE1, STRIDE2
        )
        if RULE == "adam":
            square, mean = tl.load(squares + place, mask, 1.0), tl.load(means + place, mask, 0.0)
            square += (1 - tl.load(settings + 7)).to(dtype) * (grad * grad - square)
            grad = mean + (1 - tl.load(settings + 6)).to(dtype) * (grad - mean)
        elif RULE == "adagrad":
            square = tl.load(squares + place, mask, 1.0) + grad * grad
        elif RULE == "rowwise":
            square = total
        tl.debug_barrier()  # several warps may read one value, and all must do so before one writes it
        if RULE == "adam":
            tl.store(means + place, grad, mask)
        if RULE == "adam" or RULE == "adagrad":
            tl.store(squares + place, square, mask)
        if RULE != "sgd":
            grad = grad / (tl.sqrt(square) + eps)
        weight = weight * shrink - lr * grad
        if roundings is not None:
            weight = _round_stochastically(weight, place, tl.load(roundings))
        tl.store(pointers, weight.to(table.dtype.element_ty), mask)
    if RULE == "rowwise":
        tl.store(squares + row, total, won)


def summed(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    if not values.numel():
        return values
    rows, sums, scratch = _sum(table, rows, values, None, None)
    won = scratch.owner.index_select(0, rows) == torch.arange(len(rows), device=rows.device)
    return torch.where(won[:, None], sums, 0)


def update(
    rule: str,
    table: Tensor,
    rows: Tensor,
    values: Tensor,
    moments: list[Tensor],
    step: Tensor,
    roundings: Tensor | None,
    settings: Tensor,
) -> None:
    if not values.numel():
        step.add_(1)
        return
    rows, sums, scratch = _sum(table, rows, values, step, settings)
    count, width = sums.shape
    means, squares = (None, None, *moments)[-2:]
    if squares is not None and squares.shape != table.shape:
        rule = "rowwise"
    layout: tuple[int, ...]
    if table.is_contiguous():
        layout = (width, width, 0, 1)
    elif table.ndim == 3:
        layout = (table.shape[2], *table.stride())
    else:
        layout = (width, table.stride(0), 0, table.stride(-1))
    block, columns = _tile(width, _UPDATE_TILE)
    tensors = (rows, sums, *scratch, settings, table, means, squares, roundings)
    _update(cdiv(count, block), *tensors, count, table.shape[0], rule, width, block, columns, *layout)
    torch.autograd.graph.increment_version(table)


def _tile(width: int, elements: int) -> tuple[int, int]:
    columns = block_size(width, _MAX_COLUMNS)
    return min(elements // columns, _MAX_ENTRIES), columns


def _sum(
    table: Tensor, rows: Tensor, values: Tensor, step: Tensor | None, settings: Tensor | None
) -> tuple[Tensor, Tensor, _Scratch]:
    """The rows, and `[n, width]` sums that hold each row's total at its winner. Advances `step`."""
    count, table_rows, dtype = rows.shape[0], table.shape[0], sum_dtype(table.dtype)
    if count >= 2**31:
        raise ValueError(f"a sparse gradient must have under 2^31 entries, got {count}: split the batch")
    width = values.numel() // count
    if torch.are_deterministic_algorithms_enabled():
        rows, values = _summed_in_order(rows, values.reshape(count, width).to(dtype))
    rows, values = rows.contiguous(), values.contiguous()
    sums, marks = values.new_empty((count, width), dtype=dtype), rows.new_empty(count, dtype=torch.int8)
    owner, reach, rate = scratch = _scratch_of(table)
    block, columns = _tile(width, _MERGE_TILE)
    programs, sizes = cdiv(count, block), (count, table_rows, width, block, columns)
    _claim(programs, rows, values, sums, marks, owner, reach, *sizes, _ROUNDS)
    _merge(programs, rows, sums, marks, owner, reach, rate, step, settings, *sizes)
    return rows, sums, scratch


def _summed_in_order(rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's last entry takes its total and the others zero, so the order of atomics cannot matter."""
    rows, order = rows.sort(stable=True)
    sums = functional.embedding_bag(order, values, torch.searchsorted(rows, rows), mode="sum")
    return rows, torch.where(sums == 0, sums.copysign(values[order]), sums)  # -0.0 keeps its meaning


def _scratch_of(table: Tensor) -> _Scratch:
    storage = table.untyped_storage()
    scratch = _scratch.get(storage)
    if scratch is None or scratch.owner.shape[0] < table.shape[0]:
        owner = table.new_empty(table.shape[0], dtype=torch.int32)
        scratch = _scratch[storage] = _Scratch(
            owner, owner.new_empty(()), owner.new_empty((), dtype=torch.float64)
        )
    return scratch
