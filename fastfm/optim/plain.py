"""Updating the rows that a sparse gradient names, in plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastfm.common.checks import check_sparse_rows, sum_dtype
from fastfm.common.noise import noise_of
from fastfm.common.options import StepSettings
from fastfm.lookups.ids import first_duplicates


def summed(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    return _totals(table, rows, values)[1]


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
    settings = StepSettings(*settings_on(torch.device("cpu")).tolist())
    rows, grad = _totals(table, rows, values)
    rate = settings.rate(step.add_(1).item())
    if not grad.numel():
        return
    weight = _take(table, rows).to(grad.dtype)
    grad = with_sign_and_decay(grad, weight, settings)
    states = [_take(moment, rows) for moment in moments]
    if rule == "ftrl":
        follow_leader(weight, grad, states[0], states[1], rate, settings)
    else:
        if rule == "adam":
            states[1].mul_(settings.beta2).addcmul_(grad, grad, value=1 - settings.beta2)
            grad = states[0].lerp_(grad, 1 - settings.beta1)
        elif rule != "sgd":
            states[0].add_(grad.square().mean(1, keepdim=True) if rule == "rowwise" else grad.square())
        if rule != "sgd":
            grad = grad / states[-1].sqrt().add_(settings.eps)
        weight.mul_(1 - settings.lr * settings.decoupled_decay).sub_(grad, alpha=rate)
    for moment, state in zip(moments, states, strict=True):
        _put(moment, rows, state)
    if roundings is not None:
        width = grad.shape[1]
        places = rows[:, None] * width + torch.arange(width, device=rows.device)
        weight = round_stochastically(weight, places, roundings)
    _put(table, rows, weight)


def with_sign_and_decay(grad: Tensor, weight: Tensor, settings: StepSettings) -> Tensor:
    grad = grad if settings.sign > 0 else -grad
    return grad.add(weight, alpha=settings.coupled_decay) if settings.coupled_decay else grad


def follow_leader(
    weight: Tensor, grad: Tensor, clipped: Tensor, square: Tensor, lr: float | Tensor, settings: StepSettings
) -> None:
    """One step of FTRL-proximal, in place.

    The rule's sum z is `clipped - weight / rate`, so only its part within +-l1 is kept. A state of zeros
    then starts from any weights, where z = 0 would wipe out the embeddings' random start.
    """
    rate = lr / (square.addcmul_(grad, grad).sqrt() + (settings.eps + lr * settings.l2))
    pull = clipped + grad
    z = pull - torch.where(weight == 0, 0, weight / rate)  # the rate may be 0
    torch.clamp(z, -settings.l1, settings.l1, out=clipped)
    weight.sub_(rate * (pull - clipped)).masked_fill_(z == clipped, 0)


def round_stochastically(exact: Tensor, places: Tensor, count: Tensor) -> Tensor:
    """float32 to one of the two nearest bfloat16 values, so that on average nothing is lost.

    The noise is a hash of each element's place and the step's `count`, so a CUDA graph draws afresh.
    """
    bits = (noise_of(places, count) + exact.view(torch.int32)) & -0x10000
    return torch.where(exact.isnan(), exact, bits.view(torch.float32)).bfloat16()


def _totals(table: Tensor, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The `[m]` touched rows, and their `[m, width]` totals in float32 or wider."""
    check_sparse_rows(rows, len(table))
    values = values.reshape(len(rows), table.shape[1:].numel()).to(sum_dtype(table.dtype))
    firsts = first_duplicates(rows)
    totals = torch.zeros_like(values).index_add_(0, firsts, values)
    touched = firsts == torch.arange(len(rows), device=rows.device)
    if not rows.is_cpu:  # where a batch of nothing but padding leaves zeros on row 0
        touched &= (rows != 0) | totals.any(1)
    return rows[touched], totals[touched]


def _take(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows).reshape(len(rows), -1)


def _put(table: Tensor, rows: Tensor, values: Tensor) -> None:
    table.index_copy_(0, rows, values.view(-1, *table.shape[1:]))
