"""One op on one workload: its inputs, the implementations to compare, and whether they agree."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

import fastfm
from fastfm.selfcheck.ids import field_offsets
from fastfm.selfcheck.peers import index_select_embedding
from fastfm.selfcheck.tasks import TASKS
from fastfm.selfcheck.workload import DEVICE, Workload

# From one input (ids, or embeddings) to the result and, after a backward pass, every gradient.
Implementation: TypeAlias = Callable[[Tensor], Sequence[Tensor]]

synchronize: Callable[[], None] = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None


def time_call(function: Callable[[], Any]) -> float:
    """Seconds from calling `function` on an idle device until the device is idle again."""
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


def exact_convolutions() -> Any:
    """A context without TF32, whose rounding would change what CCPM selects in most columns."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`. Either may be sparse."""

    def norm(tensor: Tensor) -> float:
        return (tensor.coalesce().values() if tensor.is_sparse else tensor).float().norm().item()

    if actual.shape != expected.shape:
        return math.inf
    difference = expected - actual if actual.is_sparse else actual - expected
    return norm(difference) / max(norm(expected), 1e-30)


def _compile_if(compiled: bool, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return torch.compile(function, fullgraph=True, dynamic=False) if compiled else function


class Trial:
    """`source` is "lookup" or "dense". The tensors in `inputs` differ, for use in turn."""

    def __init__(self, op: str, workload: Workload, source: str = "lookup", backward: bool = True) -> None:
        self.op, self.workload, self.source, self.backward = op, workload, source, backward
        self.task = TASKS[op](workload)
        self.width = math.prod(self.task.row)
        self.tables: list[Tensor] = []
        if source == "lookup":
            rows = workload.field_sizes or (workload.rows // workload.fields,) * workload.fields
            self.table_rows = rows if op == "per_field" else (workload.rows,)
            self.tables = [workload.normal(count, self.width) for count in self.table_rows]
        self._offsets = workload.offsets()
        self._upstream: Tensor | None = None

    def new_input(self, seed: int = 0) -> Tensor:
        w = self.workload
        if self.source == "dense":
            return w.normal(w.batch, w.fields, *self.task.row)
        ids = w.ids(seed)
        return ids % self.table_rows[0] if w.buckets else ids

    def rows_of(self, ids: Tensor) -> Tensor:
        """The rows that `ids` name, counting through the tables one after another."""
        return ids + (
            field_offsets(self.table_rows, ids.device) if self.op == "per_field" else self._offsets.long()
        )

    def _differentiated(self, forward: Callable[[Tensor], Tensor]) -> Implementation:
        def forward_only(given: Tensor) -> Sequence[Tensor]:
            with torch.no_grad():
                return (forward(given),)

        def both_passes(given: Tensor) -> Sequence[Tensor]:
            result = forward(given)
            if self._upstream is None:
                self._upstream = torch.randn(result.shape, dtype=result.dtype, device=result.device)
            leaves = (*(self.tables or [given]), *self.task.weights)
            gradients = torch.autograd.grad(result, leaves, self._upstream)
            return (result.detach(), *gradients)

        return both_passes if self.backward else forward_only

    def through(self, ops: Any, *, compiled: bool = False) -> Implementation:
        """The op from `fastfm` or from `fastfm.reference`. Making the lookup is part of each call."""
        run, sparse = self.task.run, self.workload.sparse
        if self.source == "dense":
            return self._differentiated(_compile_if(compiled, lambda x: run(ops, x)))
        per_field = self.op == "per_field"
        table, sizes = (self.tables, None) if per_field else (self.tables[0], self.workload.field_sizes)
        return self._differentiated(
            _compile_if(
                compiled, lambda ids: run(ops, fastfm.lookup(ids, table, field_sizes=sizes, sparse=sparse))
            )
        )

    def peer(self, *, compiled: bool = False, index_select: bool = False) -> Implementation:
        """Plain PyTorch, gathering with `F.embedding` or else with `index_select`."""
        tables, offsets, row, interact = self.tables, self._offsets, self.task.row, self.task.peer
        sparse, per_field, hashed = self.workload.sparse, self.op == "per_field", self.workload.buckets

        def embed(rows: Tensor, table: Tensor) -> Tensor:
            return (
                index_select_embedding(rows, table)
                if index_select
                else F.embedding(rows, table, sparse=sparse)
            )

        def gather(ids: Tensor) -> Tensor:
            if per_field:
                return torch.stack([embed(*each) for each in zip(ids.unbind(1), tables, strict=True)], 1)
            x = embed(ids if hashed else ids + offsets, tables[0])
            return x if len(row) == 1 else x.unflatten(2, row)

        if self.source == "dense":
            return self._differentiated(_compile_if(compiled, interact))
        if sparse and self.backward:  # Inductor cannot return a sparse gradient
            after_gather = _compile_if(compiled, interact)
            return self._differentiated(lambda ids: after_gather(gather(ids)))
        return self._differentiated(_compile_if(compiled, lambda ids: interact(gather(ids))))

    def check(self, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
        """Raise AssertionError unless two implementations agree. Returns the results' relative error."""
        errors = [relative_error(*pair) for pair in zip(ours, theirs, strict=True)]
        limits = [1e-4] * len(errors)
        if self.workload.dtype.itemsize == 2:
            # Plain PyTorch sums a hot row's gradient in half precision, so its gradients are no yardstick.
            errors, limits = errors[:1], [3e-2]
        elif self.task.selects:
            # A near-tie that falls the other way changes a few entries by much, and their gradients too.
            strays = ((ours[0] - theirs[0]).abs() > 1e-4).float().mean().item() if errors[0] < 1 else 1.0
            if strays > 0.02:
                raise AssertionError(f"{strays:.1%} of the results differ")
            limits = [3e-2 + 2 * strays**0.5] * len(errors)
        for position, (error, limit) in enumerate(zip(errors, limits, strict=True)):
            if not error <= limit:
                what = f"gradient {position}" if position else "the result"
                raise AssertionError(f"{what} has a relative error of {error:.1e}, above {limit:.0e}")
        return errors[0]
