"""Summing a sparse gradient's duplicates, with no sort and no wait for the host.

Two launches, so that the second sees all that the first wrote:

    claim    entries copy their gradients to `sums` and write their positions to `owner[row]`; any one wins
    merge    the others add theirs to the winner's

`owner` is only read where this step wrote it, so it is never cleared.

A launch can serve several like tables with `count` entries each, one table's after another's. It is given
the first table's tensors, and finds the others' in a `directory`.
"""

import functools
import itertools
import weakref
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.device_cache import IndexTables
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
# The columns of `directory`, an int64 [tables, 9]: a table's number of rows, and then addresses.
_LENGTH, OWNER, REACH, RATE, STEP, TABLE, MEANS, SQUARES, ROUNDINGS = (tl.constexpr(at) for at in range(9))


class _Scratch(NamedTuple):
    owner: Tensor  # [V] int32
    # Blank entries stand for padding: `PADDING_GRADIENT`, or on row 0 either zero, as coalescing loses the
    # sign. 0: every entry is blank; 1: those of row 0 are; 2: row 0 is touched.
    reach: Tensor
    rate: Tensor  # this step's learning rate, with its corrections


_scratch: weakref.WeakKeyDictionary[torch.UntypedStorage, _Scratch] = weakref.WeakKeyDictionary()


@triton.jit
def block_entries(
    rows: tl.tensor, directory: tl.tensor, count: tl.tensor, table_rows: tl.tensor, BLOCK: tl.constexpr
) -> tuple:
    """This block's positions, their rows, and which lie in the table, each `[BLOCK, 1]`.

    Then its table's number, and whether it is that table's first block.
    """
    which, block = 0, tl.program_id(0)
    if directory is not None:
        blocks = tl.cdiv(count, BLOCK).to(tl.int32)
        which, block = block // blocks, block % blocks
        table_rows = tl.load(directory + which * (ROUNDINGS + 1) + _LENGTH).to(table_rows.dtype)
    within = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    at = within + count * which
    row = tl.load(rows + at, within < count, -1)
    valid = (row >= 0) & (row < table_rows)
    tl.device_assert(valid | (within >= count), "fastfm: a sparse gradient names a row outside its table")
    return at, tl.where(valid, row, 0), valid, which, block == 0


@triton.jit
def of_table(first: tl.tensor, directory: tl.tensor, which: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    """What table `which` has in place of the `first` table's tensor."""
    if directory is not None:
        first = tl.multiple_of(tl.load(directory + which * (ROUNDINGS + 1) + COLUMN).to(first.dtype), 16)
    return first


@Kernel
def _claim(
    rows: tl.tensor,
    values: tl.tensor,
    sums: tl.tensor,
    marks: tl.tensor,
    owner: tl.tensor,
    reach: tl.tensor,
    directory: tl.tensor,
    count: tl.int64,
    table_rows: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    at, row, valid, which, leads = block_entries(rows, directory, count, table_rows, BLOCK)
    kept, level = valid, 0
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = valid & (column < WIDTH)
        grad = tl.load(values + at * WIDTH + column, inside, 0.0).to(sums.dtype.element_ty)
        blank = (grad == 0) & ((row == 0) | (grad.to(tl.float32).to(tl.int32, bitcast=True) < 0))
        level = tl.maximum(level, tl.max(tl.where(inside & ~blank, tl.where(row == 0, 2, 1), 0)))
        grad, kept = combine_duplicates(row, grad, valid, ROUNDS)
        tl.store(sums + at * WIDTH + column, grad, inside & kept)
    tl.store(of_table(owner, directory, which, OWNER) + row, at.to(tl.int32), kept)
    tl.store(marks + at, (2 * level + kept.to(tl.int32)).to(tl.int8), valid)
    tl.store(of_table(reach, directory, which, REACH), 0, leads)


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
    directory: tl.tensor,
    count: tl.int64,
    table_rows: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at, row, valid, which, leads = block_entries(rows, directory, count, table_rows, BLOCK)
    mark = tl.load(marks + at, valid, 0).to(tl.int32)
    kept = (mark & 1) != 0
    winner = tl.load(of_table(owner, directory, which, OWNER) + row, kept, 0).to(tl.int64)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        lost = kept & (winner != at) & (column < WIDTH)
        grad = tl.load(sums + at * WIDTH + column, lost, 0.0)
        tl.atomic_add(sums + winner * WIDTH + column, grad, lost, sem="relaxed")
    if step is not None:
        tl.atomic_max(of_table(reach, directory, which, REACH), tl.max(mark) >> 1, sem="relaxed")
        if leads:
            steps = (tl.atomic_add(of_table(step, directory, which, STEP), 1.0, sem="relaxed") + 1).to(
                tl.float64
            )
            lr = tl.load(settings + LR) / (1 + (steps - 1) * tl.load(settings + LR_DECAY))
            first, second = _power(tl.load(settings + BETA1), steps), _power(tl.load(settings + BETA2), steps)
            tl.store(of_table(rate, directory, which, RATE), lr * tl.sqrt(1 - second) / (1 - first))


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.where(base > 0, tl.exp(exponent * tl.log(tl.where(base > 0, base, 1))), 0)


def entry_tile(width: int, elements: int) -> tuple[int, int]:
    columns = block_size(width, _MAX_COLUMNS)
    return min(elements // columns, _MAX_ENTRIES), columns


def directory_of(tables: list[tuple]) -> Tensor:
    """From each table's tensors for the columns from `STEP` on, which may be None but for `TABLE`."""
    lines = []
    for step, table, *state in tables:
        tensors = (*_scratch_of(table), step, table, *state)
        lines.append((len(table), *(0 if each is None else each.data_ptr() for each in tensors)))
    return _uploaded((tuple(itertools.chain(*lines)),), tables[0][1].device).tensors()[0]


_uploaded = functools.lru_cache(maxsize=256)(IndexTables)


def sum_at_winners(
    table: Tensor,
    gradients: list[tuple[Tensor, Tensor]],
    step: Tensor | None = None,
    settings: Tensor | None = None,
    directory: Tensor | None = None,
) -> tuple[Tensor, Tensor, _Scratch]:
    """The rows, and `[n, width]` sums that hold each row's total at its winner. Advances `step`.

    `gradients` has the rows and values of `table`, or of each table in `directory`.
    """
    count, table_rows, dtype = gradients[0][0].shape[0], table.shape[0], sum_dtype(table.dtype)
    if count >= 2**31:
        raise ValueError(f"a sparse gradient must have under 2^31 entries, got {count}: split the batch")
    if torch.are_deterministic_algorithms_enabled():  # all but one entry of a row then add zero
        gradients = [(rows, sum_into_first(rows, values.to(dtype))) for rows, values in gradients]
    rows, values = gradients[0] if directory is None else map(torch.cat, zip(*gradients, strict=True))
    rows, values, total = rows.contiguous(), values.contiguous(), count * len(gradients)
    width = values.numel() // total
    sums, marks = values.new_empty((total, width), dtype=dtype), rows.new_empty(total, dtype=torch.int8)
    owner, reach, rate = scratch = _scratch_of(table)
    block, columns = entry_tile(width, _TILE)
    programs = cdiv(count, block) * len(gradients)
    entries: dict[str, Any] = {"rows": rows, "sums": sums, "marks": marks, "count": count}
    tables: dict[str, Any] = {
        "owner": owner,
        "reach": reach,
        "directory": directory,
        "table_rows": table_rows,
    }
    tile: dict[str, Any] = {"WIDTH": width, "BLOCK": block, "COLUMNS": columns}
    _claim(programs, values=values, **entries, **tables, **tile, ROUNDS=_ROUNDS)
    _merge(programs, rate=rate, step=step, settings=settings, **entries, **tables, **tile)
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
