"""Updating the rows that a sparse gradient names: each one's winning entry applies its total."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.gradients.listing import sum_into_first
from fastfm.kernels.gpu.launch import Kernel, cdiv
from fastfm.kernels.gpu.noise import noise_of
from fastfm.kernels.gpu.owners import (
    BETA1,
    BETA2,
    COUPLED_DECAY,
    DECOUPLED_DECAY,
    EPS,
    L1,
    L2,
    LR,
    MEANS,
    OWNER,
    RATE,
    REACH,
    ROUNDINGS,
    SIGN,
    SQUARES,
    TABLE,
    block_entries,
    directory_of,
    entry_tile,
    of_table,
    sum_at_winners,
)

_TILE = 1024
# Tables share launches at the price of a copy of their gradients, so only small ones do, and not all at once.
_SHARING_ELEMENTS, _MOST_SHARING = 2**19, 64


class _Update(NamedTuple):
    rule: str
    table: Tensor
    rows: Tensor
    values: Tensor
    moments: list[Tensor]
    step: Tensor
    roundings: Tensor | None
    settings_on: Callable[[torch.device], Tensor]

    def tensors(self) -> tuple:
        """Step, table, means, squares and roundings; None for those that it lacks."""
        return self.step, self.table, *(None, None, *self.moments)[-2:], self.roundings


@triton.jit
def _round_stochastically(exact: tl.tensor, place: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The twin of `fastfm.optim.plain`'s: add 16 bits of noise below bfloat16's last, then drop them."""
    bits = (exact.to(tl.int32, bitcast=True) + noise_of(place, count)) & -0x10000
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
    sign, decay = tl.load(settings + SIGN).to(grad.dtype), tl.load(settings + COUPLED_DECAY).to(grad.dtype)
    return pointers, weight, sign * grad + tl.where(decay != 0, decay * weight, 0.0)


@triton.jit
def _follow_leader(
    weight: tl.tensor, pull: tl.tensor, square: tl.tensor, lr: tl.tensor, beta: tl.tensor, settings: tl.tensor
) -> tuple:
    """The twin of `fastfm.optim.plain`'s: the new weight, and the new clipped z."""
    l1, l2 = tl.load(settings + L1).to(weight.dtype), tl.load(settings + L2).to(weight.dtype)
    rate = lr / (tl.sqrt(square) + (beta + lr * l2))
    z = pull - weight / tl.where(weight == 0, 1.0, rate)
    clipped = tl.where(z > l1, l1, tl.where(z < -l1, -l1, z))
    return tl.where(z == clipped, 0.0, weight - rate * (pull - clipped)), clipped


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
    directory: tl.tensor,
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
    at, row, valid, which, _ = block_entries(rows, directory, count, table_rows, BLOCK)
    owner, table = of_table(owner, directory, which, OWNER), of_table(table, directory, which, TABLE)
    reach, rate = of_table(reach, directory, which, REACH), of_table(rate, directory, which, RATE)
    if means is not None:
        means = of_table(means, directory, which, MEANS)
    if squares is not None:
        squares = of_table(squares, directory, which, SQUARES)
    if roundings is not None:
        roundings = of_table(roundings, directory, which, ROUNDINGS)
    won = valid & (tl.load(owner + row, valid, -1) == at) & (tl.load(reach) > (row == 0).to(tl.int32))
    lr, eps = tl.load(rate).to(dtype), tl.load(settings + EPS).to(dtype)
    shrink = (1 - tl.load(settings + LR) * tl.load(settings + DECOUPLED_DECAY)).to(dtype)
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
            square += (1 - tl.load(settings + BETA2)).to(dtype) * (grad * grad - square)
            grad = mean + (1 - tl.load(settings + BETA1)).to(dtype) * (grad - mean)
        elif RULE == "adagrad":
            square = tl.load(squares + place, mask, 1.0) + grad * grad
        elif RULE == "ftrl":
            square = tl.load(squares + place, mask, 1.0) + grad * grad
            pull = tl.load(means + place, mask, 0.0) + grad
        elif RULE == "rowwise":
            square = total
        tl.debug_barrier()  # several warps may read one value, and all must do so before one writes it
        if RULE == "adam":
            tl.store(means + place, grad, mask)
        if RULE != "sgd" and RULE != "rowwise":
            tl.store(squares + place, square, mask)
        if RULE == "ftrl":
            weight, clipped = _follow_leader(weight, pull, square, lr, eps, settings)
            tl.store(means + place, clipped, mask)
        else:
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
    if torch.are_deterministic_algorithms_enabled():  # a total's place decides how a norm over them rounds
        return sum_into_first(rows, values.to(sum_dtype(table.dtype)))
    rows, sums, scratch = sum_at_winners(table, [(rows, values)])
    won = scratch.owner.index_select(0, rows) == torch.arange(len(rows), device=rows.device)
    return torch.where(won[:, None], sums, 0)


def update(*arguments: Any) -> None:
    _apply([_Update(*arguments)])


def update_all(updates: list[tuple]) -> None:
    """`update` for each tuple of arguments. Tables that differ only in length share launches."""
    groups: dict[tuple, list[_Update]] = {}
    views: Counter[int] = Counter()
    for each in map(_Update._make, updates):
        table, values = each.table, each.values
        aligned = all(tensor is None or tensor.data_ptr() % 16 == 0 for tensor in each.tensors())
        if aligned and 0 < values.numel() <= _SHARING_ELEMENTS:
            storage = table.untyped_storage().data_ptr()
            views[storage] += 1  # views of one storage share their scratch, so they take turns
            form = table.device, table.dtype, table.stride(), values.shape, values.dtype
            groups.setdefault((each.rule, each.settings_on, views[storage], *form), []).append(each)
        else:
            _apply([each])
    for group in groups.values():
        for first in range(0, len(group), _MOST_SHARING):
            _apply(group[first : first + _MOST_SHARING])


def _apply(group: list[_Update]) -> None:
    first = group[0]
    step, table, means, squares, roundings = first.tensors()
    if not first.values.numel():
        step.add_(1)
        return
    settings = first.settings_on(table.device)
    directory = directory_of([each.tensors() for each in group]) if len(group) > 1 else None
    gradients = [(each.rows, each.values) for each in group]
    rows, sums, scratch = sum_at_winners(table, gradients, step, settings, directory)
    count, width = len(first.rows), sums.shape[1]
    strides: tuple[int, ...]
    if table.is_contiguous():
        inner, strides = width, (width, 0, 1)
    elif table.ndim == 3:
        inner, strides = table.shape[2], table.stride()
    else:
        inner, strides = width, (table.stride(0), 0, table.stride(-1))
    block, columns = entry_tile(width, _TILE)
    programs = cdiv(count, block) * len(group)
    _update(
        programs, rows=rows, sums=sums, owner=scratch.owner, reach=scratch.reach, rate=scratch.rate,
        settings=settings, table=table, means=means, squares=squares, roundings=roundings,
        directory=directory, count=count, table_rows=table.shape[0], RULE=first.rule, WIDTH=width,
        BLOCK=block, COLUMNS=columns, INNER=inner, STRIDE0=strides[0], STRIDE1=strides[1], STRIDE2=strides[2],
    )  # fmt: skip
