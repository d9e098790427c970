"""Each op as a pair of `torch.library` ops, for torch.compile and for meta and fake tensors."""

import ast
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastfm.dispatch.guards import refuse_freed, refuse_second_derivative
from fastfm.dispatch.operands import Gradient, Operand, Structure, new_gradients, unflatten, wishes
from fastfm.gradients.tables import TableGradients, split_dense
from fastfm.lookups.layout import Layout, Options
from fastfm.lookups.lookup import Lookup
from fastfm.lookups.planning import cached_layout

if TYPE_CHECKING:
    from fastfm.dispatch.op import Op

_LIBRARY = torch.library.Library("fastfm", "FRAGMENT")


def encode(structure: Structure, options: tuple) -> str:
    """Everything static about a call, as text: a schema has no type for nested tuples."""
    plain = tuple((entry[0].recipe, entry[1]) if isinstance(entry, tuple) else entry for entry in structure)
    return repr(_pinned((plain, options)))


def _pinned(value: Any) -> Any:
    """Plain nested tuples. The ints of a lookup that was made outside the graph may be symbolic."""
    if isinstance(value, tuple):
        return tuple(_pinned(each) for each in value)
    return operator.index(value) if type(value) is int else value


@functools.lru_cache(maxsize=1024)
def _decode(text: str) -> tuple[Structure, tuple]:
    plain, options = ast.literal_eval(text)
    return [(_densely(entry[0]), entry[1]) if isinstance(entry, tuple) else entry for entry in plain], options


def _densely(recipe: tuple) -> Layout:
    """A registered op returns dense gradients only. Where sparse ones matter, `Op` does not come here."""
    return cached_layout(*recipe[:-1], tuple(Options(*recipe[-1])._replace(sparse=False)))


def _buffers(gradients: list[Gradient]) -> list[Tensor]:
    """A registered op's outputs may not alias, so a lookup's dense gradients cross as one buffer."""
    buffers = []
    for gradient in gradients:
        if isinstance(gradient, TableGradients):
            buffers += [gradient.dense] if gradient.values is None else [gradient.values, gradient.dense]
        elif gradient is not None:
            buffers.append(gradient)
    return buffers


def _per_tensor(buffers: list[Tensor], operands: list[Operand], needs: list[bool]) -> list[Tensor | None]:
    remaining = iter(buffers)
    flat: list[Tensor | None] = []
    for operand, (wanted, tables) in zip(operands, wishes(operands, needs), strict=True):
        if isinstance(operand, Lookup):
            flat.append(None)
            if operand.values is not None:
                flat.append(next(remaining) if wanted else None)
            flat += (
                split_dense(operand, tables, next(remaining))
                if wanted or any(tables)
                else [None] * len(tables)
            )
        elif operand is not None:
            flat.append(next(remaining) if wanted else None)
    return flat


def _define(name: str, real: Callable[..., list[Tensor]], fake: Callable[..., list[Tensor]]) -> Any:
    """`torch.library.custom_op`, without the checks that it makes on every call."""
    tags = (torch.Tag.pt2_compliant_tag,)
    _LIBRARY.define(torch.library.infer_schema(real, op_name=name, mutates_args=()), tags=tags)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastfm::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.fastfm, name).default


def register(op: "Op") -> Callable[..., Tensor]:
    """Define `torch.ops.fastfm.<name>` and its backward, and return a traceable way to call it."""

    def unpack(tensors: list[Tensor], static: str) -> tuple[list[Operand], tuple]:
        structure, options = _decode(static)
        return unflatten(tensors, structure), op.options(*options)

    def forward(
        tensors: list[Tensor], static: str, dtype: torch.dtype, backend: str, saving: bool
    ) -> list[Tensor]:
        operands, options = unpack(tensors, static)
        refuse_freed(tensors, operands, op.operands)
        return op.forward(operands, options, dtype, backend, saving)

    def fake_forward(
        tensors: list[Tensor], static: str, dtype: torch.dtype, backend: str, saving: bool
    ) -> list[Tensor]:
        operands, options = unpack(tensors, static)
        return op.allocate(*operands, options, dtype, backend if saving else None)

    def backward(
        grad: Tensor,
        outputs: list[Tensor | None],
        tensors: list[Tensor],
        static: str,
        backend: str,
        needs: list[bool],
    ) -> list[Tensor]:
        operands, options = unpack(tensors, static)
        refuse_freed(tensors, operands, op.operands)
        return _buffers(op.backward(grad, outputs, operands, options, backend, needs))

    def fake_backward(
        grad: Tensor,
        outputs: list[Tensor | None],
        tensors: list[Tensor],
        static: str,
        backend: str,
        needs: list[bool],
    ) -> list[Tensor]:
        return _buffers(new_gradients(unpack(tensors, static)[0], needs))

    def save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
        tensors, ctx.static, _, ctx.backend, _ = inputs
        ctx.needs = [tensor.requires_grad for tensor in tensors]
        rereads = op.rereads_result(unpack(tensors, ctx.static)[1])
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*tensors, output[0] if rereads else None, *output[1:])

    def differentiate(ctx: Any, grads: list[Tensor]) -> tuple:
        refuse_second_derivative()
        saved = list(ctx.saved_tensors)
        tensors, outputs = saved[: len(ctx.needs)], saved[len(ctx.needs) :]
        buffers = backward_op(grads[0], outputs, tensors, ctx.static, ctx.backend, ctx.needs)
        return _per_tensor(buffers, unpack(tensors, ctx.static)[0], ctx.needs), None, None, None, None

    forward_op = _define(op.name, forward, fake_forward)
    backward_op = _define(f"{op.name}_backward", backward, fake_backward)
    torch.library.register_autograd(forward_op, differentiate, setup_context=save, lib=_LIBRARY)

    def call(
        tensors: list[Tensor], structure: Structure, options: tuple, dtype: torch.dtype, backend: str
    ) -> Tensor:
        saving = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        return forward_op(tensors, encode(structure, options), dtype, backend, saving)[0]

    return call
