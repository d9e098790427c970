"""Summing a sparse gradient's duplicates, with no sort and no wait for the host.

Two launches, so that the second sees all that the first wrote:

    claim    entries copy their gradients to `sums` and write their positions to `owner[row]`; any one wins
    merge    the others add theirs to the winner's

`owner` is only read where this step wrote it, so it is never cleared.
"""

import weakref
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import StepSettings
from fastfm.gradients.listing import sum_into_first
from fastfm.kernels.gpu.duplicates import combine_duplicates
from fastfm.kernels.gpu.launch import Kernel, block_size, cdiv

_TILE, _MAX_ENTRIES, _MAX_COLUMNS = 2048, 256, 128
_ROUNDS = 3
# Where each of the `StepSettings` stands in the `settings` tensor.
LR, SIGN, COUPLED_DECAY, DECOUPLED_DECAY, EPS, LR_DECAY, BETA1, BETA2, L1, L2 = (
    tl.constexpr(at) for at in range(len(StepSettings.__annotations__))
)


class _Scratch(NamedTuple):
    owner: Tensor  # [V] int32
    # Blank entries stand for padding: `PADDING_GRADIENT`, or on row 0 either zero, as coalescing loses the
    # sign. 0: every entry is blank; 1: those of row 0 are; 2: row 0 is touched.
    reach: Tensor
    rate: Tensor  # this step's learning rate, with its corrections


_scratch: weakref.WeakKeyDictionary[torch.UntypedStorage, _Scratch] = weakref.WeakKeyDictionary()


@triton.jit
def block_entries(rows: tl.tensor, count: tl.tensor, table_rows: tl.tensor, BLOCK: tl.constexpr) -> tuple:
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
    at, row, valid = block_entries(rows, count, table_rows, BLOCK)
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
    at, row, valid = block_entries(rows, count, table_rows, BLOCK)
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
            lr = tl.load(settings + LR) / (1 + (steps - 1) * tl.load(settings + LR_DECAY))
            first, second = _power(tl.load(settings + BETA1), steps), _power(tl.load(settings + BETA2), steps)
            tl.store(rate, lr * tl.sqrt(1 - second) / (1 - first))


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.where(base > 0, tl.exp(exponent * tl.log(tl.where(base > 0, base, 1))), 0)


def entry_tile(width: int, elements: int) -> tuple[int, int]:
    columns = block_size(width, _MAX_COLUMNS)
    return min(elements // columns, _MAX_ENTRIES), columns


def sum_at_winners(
    table: Tensor, rows: Tensor, values: Tensor, step: Tensor | None, settings: Tensor | None
) -> tuple[Tensor, Tensor, _Scratch]:
    """The rows, and `[n, width]` sums that hold each row's total at its winner. Advances `step`."""
    count, table_rows, dtype = rows.shape[0], table.shape[0], sum_dtype(table.dtype)
    if count >= 2**31:
        raise ValueError(f"a sparse gradient must have under 2^31 entries, got {count}: split the batch")
    width = values.numel() // count
    if torch.are_deterministic_algorithms_enabled():  # all but one entry of a row then add zero
        values = sum_into_first(rows, values.to(dtype))
    rows, values = rows.contiguous(), values.contiguous()
    sums, marks = values.new_empty((count, width), dtype=dtype), rows.new_empty(count, dtype=torch.int8)
    owner, reach, rate = scratch = _scratch_of(table)
    block, columns = entry_tile(width, _TILE)
    programs, sizes = cdiv(count, block), (count, table_rows, width, block, columns)
    _claim(programs, rows, values, sums, marks, owner, reach, *sizes, _ROUNDS)
    _merge(programs, rows, sums, marks, owner, reach, rate, step, settings, *sizes)
    return rows, sums, scratch


def _scratch_of(table: Tensor) -> _Scratch:
    storage = table.untyped_storage()
    scratch = _scratch.get(storage)
    if scratch is None or scratch.owner.shape[0] < table.shape[0]:
        owner = table.new_empty(table.shape[0], dtype=torch.int32)
        scratch = _scratch[storage] = _Scratch(
            owner, owner.new_empty(()), owner.new_empty((), dtype=torch.float64)
        )
    return scratch
