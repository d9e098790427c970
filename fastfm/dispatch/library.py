"""Each op as `torch.library` ops, for torch.compile and for meta and fake tensors.

`fastfm::NAME` is what the compiler's front end sees. Traced further, it chooses a backend as an eager call
does, and becomes either plain ATen or the opaque `NAME_forward` and `NAME_backward`.
"""

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastfm.dispatch.autograd import Passes
from fastfm.dispatch.backends import choose
from fastfm.dispatch.definition import Call, Definition, run_backward, run_forward
from fastfm.dispatch.guards import refuse_freed
from fastfm.dispatch.operands import (
    Gradient,
    Layouts,
    Operand,
    flatten,
    flatten_gradients,
    new_gradients,
    unflatten,
)
from fastfm.gradients.tables import TableGradients
from fastfm.lookups.ids import check_ids
from fastfm.lookups.layout import Layout
from fastfm.lookups.lookup import Lookup
from fastfm.lookups.planning import cached_layout

_LIBRARY = torch.library.Library("fastfm", "FRAGMENT")


def encode(layouts: Layouts, options: tuple) -> str:
    """Everything static about a call, as text: a schema has no type for nested tuples."""
    return repr(_pinned((tuple(None if each is None else each.recipe for each in layouts), options)))


def _pinned(value: Any) -> Any:
    """Plain nested tuples. The ints of a lookup that was made outside the graph may be symbolic."""
    if isinstance(value, tuple):
        return tuple(_pinned(each) for each in value)
    return operator.index(value) if type(value) is int else value


@functools.lru_cache(maxsize=1024)
def _decode(text: str) -> tuple[list[Any], tuple]:
    recipes, options = ast.literal_eval(text)
    return [None if recipe is None else _densely(*recipe) for recipe in recipes], options


def _densely(name: str, columns: int, specs: tuple, slots: Any, options: tuple, is_jagged: bool) -> Layout:
    """A registered op returns dense gradients only. Where sparse ones matter, a call does not come here."""
    *others, _, by_partner = options
    return cached_layout(name, columns, specs, slots, (*others, False, by_partner), is_jagged)


def _define(name: str, real: Callable[..., Any], fake: Callable[..., Any] | None) -> Any:
    """`torch.library.custom_op`, without the checks that it makes on every call.

    An op with no `fake` is traced through.
    """
    tags = (torch.Tag.pt2_compliant_tag,)
    _LIBRARY.define(torch.library.infer_schema(real, op_name=name, mutates_args=()), tags=tags)
    _LIBRARY.impl(name, real, "CompositeImplicitAutograd" if fake is None else "CompositeExplicitAutograd")
    if fake is not None:
        torch.library.register_fake(f"fastfm::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.fastfm, name).default


def _checked_copy(ids: Tensor, offsets: Tensor | None, static: str) -> Tensor:
    return check_ids(Lookup(ids, None, (), _decode(static)[0][0], offsets)).ids.clone()


_check = _define("check_ids", _checked_copy, lambda ids, offsets, static: ids.clone())


def check_ids_traceably(x: Lookup) -> Lookup:
    return replace(x, ids=_check(x.ids, x.offsets, encode([x.layout], ())))


def _buffers(gradients: Sequence[Gradient]) -> list[Tensor]:
    """A registered op's outputs may not alias, so a lookup's dense gradients cross as one stack."""
    buffers = []
    for gradient in gradients:
        if isinstance(gradient, TableGradients):
            x = gradient.x
            buffers.append(gradient.start_dense(x.dtype).to(x.dtype))
            if x.values is not None and (values := gradient.start_values(x.dtype)) is not None:
                buffers.append(values.to(x.values.dtype))
        elif gradient is not None:
            buffers.append(gradient)
    return buffers


def _from_buffers(buffers: list[Tensor], operands: list[Operand], needs: Sequence[bool]) -> list[Any]:
    gradients, remaining = new_gradients(operands, needs), iter(buffers)
    for at, gradient in enumerate(gradients):
        if isinstance(gradient, TableGradients):
            gradient.dense = next(remaining)
            gradient.values = next(remaining) if gradient.values_wanted else None
        elif gradient is not None:
            gradients[at] = next(remaining)
    return flatten_gradients(operands, gradients)


def register(op: Definition, run: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Define the three ops, and return the first. `run` is the eager call, given other `Passes`."""

    def unpack(tensors: Sequence[Any], static: str) -> tuple[list[Operand], Layouts, tuple]:
        layouts, options = _decode(static)
        return unflatten(tensors, layouts), layouts, op.options(*options)

    def real_call(tensors: Sequence[Any], static: str, dtype: torch.dtype, name: str) -> tuple[Call, list]:
        operands, layouts, options = unpack(tensors, static)
        refuse_freed(tensors, operands, op.operands)
        backend: Any = choose(name, op.name, tensors[0], (*operands, options))
        return Call(op, layouts, options, dtype, backend), operands

    def forward(
        tensors: list[Tensor | None], static: str, dtype: torch.dtype, backend: str, saving: bool
    ) -> list[Tensor]:
        return run_forward(*real_call(tensors, static, dtype, backend), saving)

    def fake_forward(tensors: list, static: str, dtype: torch.dtype, _: str, saving: bool) -> list[Tensor]:
        operands, _layouts, options = unpack(tensors, static)
        return op.allocate(*operands, options, dtype, saving)

    def backward(
        grad: Tensor,
        outputs: list[Tensor | None],
        tensors: list[Tensor | None],
        static: str,
        backend: str,
        needs: list[bool],
    ) -> list[Tensor]:
        call, operands = real_call(tensors, static, grad.dtype, backend)
        return _buffers(run_backward(call, grad, outputs, operands, needs))

    def fake_backward(grad: Tensor, outputs: list, tensors: list, static: str, _: str, needs: list) -> list:
        return _buffers(new_gradients(unpack(tensors, static)[0], needs))

    forward_op = _define(f"{op.name}_forward", forward, fake_forward)
    backward_op = _define(f"{op.name}_backward", backward, fake_backward)

    def traced_forward(call: Call, operands: Sequence[Operand], saving: bool) -> list[Tensor]:
        static = encode(call.layouts, call.options)
        return forward_op(flatten(operands)[0], static, call.dtype, call.backend.name, saving)

    def traced_backward(call: Call, grad: Tensor, outputs: Any, tensors: Any, needs: Any) -> list[Any]:
        static = encode(call.layouts, call.options)
        buffers = backward_op(grad, outputs, tensors, static, call.backend.name, needs)
        return _from_buffers(buffers, unflatten(tensors, call.layouts), needs)

    passes = Passes(traced_forward, traced_backward, check_ids_traceably)

    def whole(tensors: list[Tensor | None], static: str, dtype: torch.dtype, forced: str | None) -> Tensor:
        tensors = [None if tensor is None else tensor.resolve_neg() for tensor in tensors]
        operands, layouts, options = unpack(tensors, static)
        return run(passes, operands, tensors, layouts, options, dtype, forced)

    return _define(op.name, whole, None)
