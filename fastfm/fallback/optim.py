"""Updating the rows that a sparse gradient names, with PyTorch."""

import math

import torch
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.gradients.runs import runs_of

_PIECE = 1 << 16  # elements updated at a time on the CPU, so that the temporaries stay in cache


def summed(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    return _combine(table, rows, values)[1]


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
    lr, sign, coupled_decay, decoupled_decay, eps, lr_decay, beta1, beta2 = settings.tolist()
    count = step.add_(1).item()
    rate = lr * math.sqrt(1 - beta2**count) / (1 - beta1**count) / (1 + (count - 1) * lr_decay)
    rows, totals = _combine(table, rows, values)
    if not totals.numel():
        return
    width = totals.shape[1]
    size = max(_PIECE // width, 1) if table.is_cpu else len(rows)
    for piece, grad in zip(rows.split(size), totals.split(size), strict=True):
        weight = _take(table, piece).to(grad.dtype)
        if sign < 0:
            grad.neg_()
        if coupled_decay:
            grad.add_(weight, alpha=coupled_decay)
        if decoupled_decay:
            weight.mul_(1 - lr * decoupled_decay)
        if rule == "sgd":
            weight.sub_(grad, alpha=rate)
        else:
            square = _take(moments[-1], piece)
            if rule == "adam":
                square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
                grad = _take(moments[0], piece).lerp_(grad, 1 - beta1)
                _put(moments[0], piece, grad)
            elif square.shape == grad.shape:
                square.addcmul_(grad, grad)
            else:
                square.add_(grad.square().mean(1, keepdim=True))
            _put(moments[-1], piece, square)
            weight.addcdiv_(grad, square.sqrt_().add_(eps), value=-rate)
        if roundings is not None:
            places = piece[:, None] * width + torch.arange(width, device=piece.device)
            weight = round_stochastically(weight, places, roundings)
        _put(table, piece, weight)


def round_stochastically(exact: Tensor, places: Tensor, count: Tensor) -> Tensor:
    """float32 to one of the two nearest bfloat16 values, so that on average nothing is lost.

    The noise is a hash of each element's place and the step's `count`. No generator is involved, so replicas
    agree, a resumed run repeats itself, and a CUDA graph draws afresh.
    """
    noise = places.int().mul_(0x2C1B3C6D).add_(count.int() * 0x61C88647)
    for multiplier in (0x297A2D39, 0x2C1B3C6D):
        noise.bitwise_xor_(noise >> 15).mul_(multiplier)
    bits = (
        noise.bitwise_right_shift_(16)
        .bitwise_and_(0xFFFF)
        .add_(exact.view(torch.int32))
        .bitwise_and_(-0x10000)
    )
    return torch.where(exact.isnan(), exact, bits.view(torch.float32)).bfloat16()


def _combine(table: Tensor, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The `[m]` touched rows, ascending, and their `[m, width]` totals in float32 or wider."""
    values = values.reshape(len(rows), table.shape[1:].numel()).to(sum_dtype(table.dtype))
    if not values.numel() or _is_blank(values):
        return rows[:0], values[:0]
    runs = None if (rows[1:] > rows[:-1]).all() else runs_of(rows)
    distinct = rows if runs is None else runs.rows
    first, last = distinct[0].item(), distinct[-1].item()
    if first < 0 or last >= len(table):
        raise IndexError(f"a sparse gradient names rows {first} to {last}, but its table has {len(table)}")
    totals = values.clone() if runs is None else runs.sum(values)
    # Off the CPU, a batch of nothing but padding leaves -0.0 on row 0, and coalescing may lose the sign.
    if first == 0 and not totals[0].any():
        own = values[rows == 0]
        if _is_blank(own) or not (own.is_cpu or own.any()):
            return distinct[1:], totals[1:]
    return distinct, totals


def _is_blank(values: Tensor) -> bool:
    """Whether every value is -0.0."""
    return values[0, 0].item() == 0 and bool((values.signbit() & (values == 0)).all())


def _take(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows).reshape(len(rows), -1)


def _put(table: Tensor, rows: Tensor, values: Tensor) -> None:
    table.index_copy_(0, rows, values.view(-1, *table.shape[1:]))
