"""What defines an op, and running one of its kernels.

An op's kernels are the module of its name in each backend's package, with

    forward(outputs, *operands, options)                     fills every output
    backward(grad, outputs, gradients, *operands, options)   fills every gradient that is not None

`outputs` comes from the op's `allocate`: the result, then what the backward needs if there is to be one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfm.common.checks import is_autocasting
from fastfm.common.torch_internals import is_any_autocast_enabled, is_lazy_zero
from fastfm.dispatch import guards
from fastfm.dispatch.backends import Backend
from fastfm.dispatch.operands import Gradient, Layouts, Operand, new_gradients
from fastfm.lookups.ids import check_ids
from fastfm.lookups.lookup import Lookup


@dataclass(frozen=True, eq=False)
class Definition:
    name: str  # of its kernel modules
    operands: tuple[str, ...]  # their names
    options: Callable[..., tuple]  # the NamedTuple of its settings
    plain: Callable[
        ..., Tensor
    ]  # `(*operands, options)` in differentiable PyTorch, on float32 or wider tensors
    # `(*operands, options, dtype, saving)` to uninitialised outputs; None for an op that needs no kernel.
    allocate: Any
    weights: tuple[str, ...] = ()  # the operands that have no batch axis
    # Elements a sample in `plain`'s largest temporary, from its arguments; None if it needs no pieces.
    temporary: Callable[..., int] | None = None
    rereads_result: Callable[[Any], bool] = lambda options: False  # whether the backward kernels do
    pools_jagged_bags: bool = False  # or else the op gets them pooled, as a tensor


class Call(NamedTuple):
    """All of a call but its tensors."""

    op: Definition
    layouts: Layouts
    options: tuple
    dtype: torch.dtype  # of the result
    backend: Backend


def run_forward(call: Call, operands: Sequence[Any], saving: bool) -> list[Tensor]:
    op, _, options, dtype, backend = call
    guards.refuse_resized(operands)
    outputs = op.allocate(*operands, options, dtype, saving)
    has_work = outputs[0].numel() > 0
    if not (has_work and backend.checks_ids(outputs[0])):
        for operand in operands:
            if isinstance(operand, Lookup):
                check_ids(operand)
    if has_work:
        without_autocast(backend.modules[op.name].forward, outputs[0], outputs, *operands, options)
    return outputs


def run_backward(
    call: Call, grad: Tensor, outputs: Sequence[Any], operands: Sequence[Operand], needs: Sequence[bool]
) -> list[Gradient]:
    guards.refuse_resized(operands)
    if grad.layout is not torch.strided or grad.is_neg() or is_lazy_zero(grad):
        grad = grad.to_dense().clone()  # autograd's lazy forms, whose memory is not their value
    gradients = new_gradients(operands, needs)
    if grad.numel():
        backward = call.backend.modules[call.op.name].backward
        without_autocast(backward, grad, grad, outputs, gradients, *operands, call.options)
    else:
        for gradient in gradients:
            if isinstance(gradient, Tensor):
                gradient.zero_()
    return gradients


def without_autocast(function: Callable[..., Any], like: Tensor, *arguments: Any) -> Any:
    """Backends choose their own precision."""
    if is_any_autocast_enabled() and is_autocasting(like.device):
        with torch.autocast(like.device.type, enabled=False):
            return function(*arguments)
    return function(*arguments)
