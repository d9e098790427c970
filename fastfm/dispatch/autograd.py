"""The autograd Function over an op's kernels, for eager and traced calls alike."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfm.common.torch_internals import direct_apply, hides_its_memory, is_transforming
from fastfm.dispatch import guards
from fastfm.dispatch.definition import Call, run_backward, run_forward
from fastfm.dispatch.operands import Operand, flatten_gradients, unflatten
from fastfm.dispatch.plain import IdGuard, run_plain
from fastfm.lookups.ids import check_ids


class Passes(NamedTuple):
    """How a call reaches its kernels: directly, or through `torch.library`."""

    forward: Callable[[Call, Sequence[Operand], bool], list[Tensor]]
    backward: Callable[..., list[Tensor | None]]  # `(call, grad, outputs, tensors, needs)`
    guard: IdGuard


def _backward_directly(
    call: Call, grad: Tensor, outputs: Sequence[Any], tensors: Sequence[Any], needs: Sequence[bool]
) -> list[Tensor | None]:
    operands = unflatten(tensors, call.layouts)
    guards.refuse_freed(tensors, operands, call.op.operands)
    return flatten_gradients(operands, run_backward(call, grad, outputs, operands, needs))


DIRECT = Passes(run_forward, _backward_directly, check_ids)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, context: tuple[Passes, Call, Sequence[Operand]], *tensors: Any) -> Tensor:
        passes, call, operands = context
        result, *kept = passes.forward(call, operands, True)
        ctx.context = passes, call
        ctx.save_for_backward(*tensors, result if call.op.rereads_result(call.options) else None, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        passes, call = ctx.context
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        tensors, outputs = saved[: len(needs)], saved[len(needs) :]
        if torch.is_grad_enabled() or is_transforming() or (passes is DIRECT and hides_its_memory(grad)):
            return None, *_backward_plainly(call, grad, tensors, needs, passes.guard)
        return None, *passes.backward(call, grad, outputs, tensors, needs)


def _backward_plainly(
    call: Call, grad: Tensor, tensors: Sequence[Any], needs: Sequence[bool], guard: IdGuard
) -> list[Tensor | None]:
    """From the op's plain form: these can be differentiated again, and take any kind of `grad`."""
    with torch.enable_grad():
        # A tensor that is given twice, or computed from another, must get only its direct share each time.
        inputs = [torch.ops.aten.alias(x) if need else x for x, need in zip(tensors, needs, strict=True)]
        result = run_plain(call.op, unflatten(inputs, call.layouts), call.options, call.dtype, guard)
    wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
    found = iter(torch.autograd.grad(result, wanted, grad, create_graph=torch.is_grad_enabled()))
    return [next(found) if need else None for need in needs]


def differentiable(name: str) -> Callable[[Passes, Call, Sequence[Operand], Sequence[Any]], Tensor]:
    """A function that runs a call's kernels, under an autograd node named after the op."""
    apply = direct_apply(type(name.title().replace("_", ""), (_Function,), {}))

    def run(passes: Passes, call: Call, operands: Sequence[Operand], tensors: Sequence[Any]) -> Tensor:
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    return apply((passes, call, operands), *tensors)
        return passes.forward(call, operands, False)[0]

    return run
