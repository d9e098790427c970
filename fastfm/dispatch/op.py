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
from fastfm.dispatch.library import check_ids_traceably, encode, register
from fastfm.dispatch.operands import Layouts, Operand, flatten
from fastfm.dispatch.plain import run_plain
from fastfm.lookups.ids import check_ids, spoil_bad_ids
from fastfm.lookups.lookup import Lookup, ModuleLookup
from fastfm.lookups.reading import minds_padding, read


class Op:
    """One fused op. Call it with checked operands, their options, and the result's dtype."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self._run_kernels = differentiable(definition.name)
        self._registered = register(definition, self._run)

    def __call__(self, operands: Sequence[Operand], options: tuple, dtype: torch.dtype) -> Tensor:
        for operand in operands:
            if isinstance(operand, Lookup) and self._is_gathered_first(operand):
                return self([self._gathered(x) for x in operands], options, dtype)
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

    def _is_gathered_first(self, x: Lookup) -> bool:
        """No kernel can run a table's hooks. Pooled bags are small, and costly to gather twice."""
        return type(x) is ModuleLookup or (x.offsets is not None and not self.definition.pools_jagged_bags)

    def _gathered(self, x: Operand) -> Operand:
        if not (isinstance(x, Lookup) and self._is_gathered_first(x)):
            return x
        return _call_modules(x) if type(x) is ModuleLookup else x.dense()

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


def _call_modules(x: Lookup) -> Tensor:
    if is_exporting() or is_transforming():
        return read(spoil_bad_ids(x)).to(x.dtype)
    if torch.compiler.is_compiling() and any(minds_padding(x, slot) for slot in range(len(x.tables))):
        return _call_modules_eagerly(x)  # how many ids are present depends on the data
    is_real = not torch.compiler.is_compiling() and guards.are_ordinary([x.ids])
    return read(check_ids(x) if is_real else check_ids_traceably(x)).to(x.dtype)


_call_modules_eagerly = never_compiled(_call_modules)
