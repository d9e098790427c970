"""What every op shares: the choice of backend, and the autograd Function over it.

An op's backend is the module of its name in `fastfm.kernels` or `fastfm.fallback`, with

    forward(outputs, *operands, options)                     fills every output
    backward(grad, outputs, gradients, *operands, options)   fills every gradient that is not None

`outputs` comes from the op's `allocate`: the result, then what the backward needs if there is to be one.
The fallback also has `evaluate(*operands, options)`: plain differentiable ATen on dense operands, for export.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfm.common.checks import is_autocasting
from fastfm.dispatch import guards
from fastfm.dispatch.backends import backend_for, backend_module
from fastfm.dispatch.library import register
from fastfm.dispatch.operands import Gradient, Operand, Structure, flatten, new_gradients, unflatten
from fastfm.gradients.tables import TableGradients
from fastfm.lookups import reading
from fastfm.lookups.lookup import Lookup


class Op:
    """One fused op.

    Args:
        name: of its backend modules.
        operands: their names, for error messages.
        options: the NamedTuple of its plain settings.
        allocate: `(*operands, options, dtype, saving_for)` to its uninitialised outputs, where
            `saving_for` is the backend that will run the backward, or None.
        evaluate: the fallback's.
        rereads_result: whether, under these options, the backward reads the result.
    """

    def __init__(
        self,
        name: str,
        operands: tuple[str, ...],
        options: Callable[..., tuple],
        allocate: Callable[..., list[Tensor]],
        evaluate: Callable[..., Tensor],
        rereads_result: Callable[[Any], bool] = lambda options: False,
    ) -> None:
        self.name, self.operands, self.options = name, operands, options
        self.allocate, self.evaluate, self.rereads_result = allocate, evaluate, rereads_result
        function = type(name.title().replace("_", ""), (_Function,), {})
        # Function.apply is a Python wrapper around this, for torch.func alone.
        self.apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]
        self.traceable = register(self)

    def __call__(self, operands: tuple[Operand, ...], options: tuple, dtype: torch.dtype) -> Tensor:
        tensors, structure = flatten(operands)
        backend = backend_for(tensors[0])
        if torch.compiler.is_compiling():
            guards.check_devices(tensors, operands, self.operands)
            # Not is_exporting(), which torch 2.11 makes true inside torch.compile as well.
            if torch.compiler._is_exporting_flag:
                dense = [reading.read(x) if isinstance(x, Lookup) else x for x in operands]
                return self.evaluate(*dense, options).to(dtype)
            if torch.is_grad_enabled() and any(
                any(x.layout.sparse) for x in operands if isinstance(x, Lookup)
            ):
                # Inductor cannot return a sparse gradient.
                return self.uncompiled(operands, options, dtype)
            return self.traceable(tensors, structure, options, dtype, backend)
        if not guards.are_ordinary(tensors) and guards.needs_dispatcher(tensors, operands, self.operands):
            return self.traceable(tensors, structure, options, dtype, backend)
        if torch.is_grad_enabled():
            return self.apply((self, operands, structure, options, dtype, backend), *tensors)
        return self.forward(operands, options, dtype, backend, False)[0]

    @torch._disable_dynamo  # torch.compiler.disable, without importing the compiler until it is called
    def uncompiled(self, operands: tuple[Operand, ...], options: tuple, dtype: torch.dtype) -> Tensor:
        return self(operands, options, dtype)

    def forward(
        self, operands: Sequence[Any], options: tuple, dtype: torch.dtype, backend: str, saving: bool
    ) -> list[Tensor]:
        guards.refuse_resized(operands)
        outputs = self.allocate(*operands, options, dtype, backend if saving else None)
        has_work = outputs[0].numel() > 0
        # On a GPU the kernels check ids themselves, if any is launched.
        if backend == "torch" or outputs[0].is_cpu or not has_work:
            for operand in operands:
                if isinstance(operand, Lookup):
                    reading.check_ids(operand)
        if has_work:
            _run(backend_module(self.name, backend).forward, outputs[0], outputs, *operands, options)
        return outputs

    def backward(
        self,
        grad: Tensor,
        outputs: Sequence[Tensor | None],
        operands: Sequence[Operand],
        options: tuple,
        backend: str,
        needs: Sequence[bool],
    ) -> list[Gradient]:
        guards.refuse_resized(operands)
        if grad.layout is not torch.strided or grad.is_neg() or grad._is_zerotensor():
            grad = grad.to_dense().clone()  # autograd's lazy forms, whose memory is not their value
        gradients = new_gradients(operands, needs)
        if grad.numel():
            module = backend_module(self.name, backend)
            _run(module.backward, grad, grad, outputs, gradients, *operands, options)
        else:
            for gradient in gradients:
                if isinstance(gradient, Tensor):
                    gradient.zero_()
        return gradients


def _run(function: Callable[..., None], like: Tensor, *arguments: Any) -> None:
    """Call a backend with autocast off: backends choose their own precision."""
    device = like.device
    if is_autocasting(device):
        with torch.autocast(device.type, enabled=False):
            function(*arguments)
    else:
        function(*arguments)


class _Function(torch.autograd.Function):
    """The eager path. A registered op would cost several times as much Python per call."""

    @staticmethod
    def forward(ctx: Any, call: tuple, *tensors: Tensor) -> Tensor:
        op, operands, structure, options, dtype, backend = call
        result, *kept = op.forward(operands, options, dtype, backend, any(ctx.needs_input_grad))
        ctx.call = op, structure, options, backend, len(tensors)
        ctx.save_for_backward(*tensors, result if op.rereads_result(options) else None, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        op: Op
        structure: Structure
        op, structure, options, backend, count = ctx.call
        guards.refuse_second_derivative()
        saved = ctx.saved_tensors
        operands = unflatten(saved, structure)
        guards.refuse_freed(saved[:count], operands, op.operands)
        gradients = op.backward(grad, saved[count:], operands, options, backend, ctx.needs_input_grad[1:])
        flat: list[Tensor | None] = [None]
        for operand, gradient in zip(operands, gradients, strict=True):
            if isinstance(gradient, TableGradients):
                tables = gradient.table_gradients()
                flat += (None, *tables) if gradient.x.values is None else (None, gradient.values, *tables)
            elif isinstance(operand, Lookup):
                flat += [None] * len(flatten([operand])[0])
            elif operand is not None:
                flat.append(gradient)
        return tuple(flat)
