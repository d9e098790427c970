"""The way of a call: to a backend's kernels or to plain PyTorch, directly or through a tracer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfm.common.ddp import protect_running_model
from fastfm.common.torch_internals import is_exporting, is_transforming, never_compiled
from fastfm.dispatch import guards
from fastfm.dispatch.autograd import DIRECT, Passes, differentiable
from fastfm.dispatch.backends import choose, forced_backend, refuse_forced_kernels
from fastfm.dispatch.definition import Call, Definition
from fastfm.dispatch.library import encode, register, traceably_checked_ids
from fastfm.dispatch.operands import Layouts, Operand, flatten
from fastfm.dispatch.plain import checked_ids, read_guarded, run_plain
from fastfm.lookups.ids import spoil_bad_ids
from fastfm.lookups.lookup import ModuleLookup


class Op:
    """One fused op. Call it with checked operands, their options, and the result's dtype."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self._run_kernels = differentiable(definition.name)
        self._registered = register(definition, self._run)

    def __call__(self, operands: Sequence[Operand], options: tuple, dtype: torch.dtype) -> Tensor:
        for operand in operands:
            if type(operand) is ModuleLookup:
                return self([_call_modules(x) for x in operands], options, dtype)
        tensors, layouts = flatten(operands)
        compiling, forced, op = torch.compiler.is_compiling(), forced_backend(), self.definition
        if not compiling and guards.are_ordinary(tensors):
            return self._run(DIRECT, operands, tensors, layouts, options, dtype, forced)
        guards.check_devices(tensors, operands, op.operands)
        if compiling and is_exporting():
            return run_plain(op, operands, options, dtype, spoil_bad_ids)
        if is_transforming():
            refuse_forced_kernels(forced, "under torch.func and in forward mode")
            return run_plain(op, operands, options, dtype, spoil_bad_ids)
        if compiling and torch.is_grad_enabled() and any(each and each.has_sparse for each in layouts):
            return self._uncompiled(operands, options, dtype)  # Inductor cannot return a sparse gradient
        if compiling or guards.needs_dispatcher(tensors, operands, op.operands):
            return self._registered(tensors, encode(layouts, options), dtype, forced)
        return self._run(DIRECT, operands, tensors, layouts, options, dtype, forced)

    @never_compiled
    def _uncompiled(self, operands: Sequence[Operand], options: tuple, dtype: torch.dtype) -> Tensor:
        protect_running_model()
        return self(operands, options, dtype)

    def _run(
        self,
        passes: Passes,
        operands: Sequence[Operand],
        tensors: Sequence[Any],
        layouts: Layouts,
        options: tuple,
        dtype: torch.dtype,
        forced: str | None,
    ) -> Tensor:
        op = self.definition
        backend = op.allocate and choose(forced, op.name, tensors[0], (*operands, options))
        if backend is None:
            guards.refuse_resized(operands)
            return run_plain(op, operands, options, dtype, passes.guard)
        return self._run_kernels(passes, Call(op, layouts, options, dtype, backend), operands, tensors)


def _call_modules(x: Operand) -> Operand:
    """No kernel can run a table's hooks, so PyTorch gathers and the op gets a tensor."""
    if not isinstance(x, ModuleLookup):
        return x
    if is_exporting() or is_transforming():
        return read_guarded(x, spoil_bad_ids).to(x.dtype)
    is_real = not torch.compiler.is_compiling() and guards.are_ordinary([x.ids])
    return read_guarded(x, checked_ids if is_real else traceably_checked_ids).to(x.dtype)
