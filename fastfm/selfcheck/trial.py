"""One op on one workload: its inputs, and the implementations to compare."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fastfm
from fastfm.selfcheck.peers import index_select_embedding
from fastfm.selfcheck.tasks import TASKS
from fastfm.selfcheck.workload import DEVICE, Workload

synchronize: Callable[[], None] = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None


def time_call(function: Callable[[], Any]) -> float:
    """Seconds from calling `function` on an idle device until the device is idle again."""
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


class Trial:
    """`source` is "lookup", where an input is ids, or "dense", where it is embeddings."""

    def __init__(self, op: str, workload: Workload, source: str | None = None, backward: bool = True) -> None:
        self.op, self.workload, self.backward = op, workload, backward
        self.source = source or ("dense" if op == "kmax_pool" else "lookup")
        self.task = TASKS[op](workload)
        self.width = math.prod(self.task.row)
        self.tables: list[Tensor] = []
        if self.source == "lookup":
            counts = workload.vocabulary if op == "per_field" else (workload.rows,)
            self.tables = [workload.normal(count, self.width) for count in counts]
        self.parameters = (*self.tables, *self.task.weights)
        self.offsets = workload.offsets()
        self.upstream: Tensor | None = None  # the result's gradient, drawn on first use
        self.mask: Tensor | None = None  # multiplies the result, during a check

    def new_input(self, seed: int = 0) -> Tensor:
        w = self.workload
        return w.ids(seed) if self.tables else w.normal(w.batch, w.fields, *self.task.row)

    def ours(self, given: Tensor, ops: Any = fastfm) -> Tensor:
        """The op from `fastfm` or from `fastfm.reference`. Making the lookup is part of each call."""
        if not self.tables:
            return self.task.run(ops, given)
        w = self.workload
        table, sizes = (self.tables, None) if self.op == "per_field" else (self.tables[0], w.vocabulary)
        return self.task.run(ops, fastfm.lookup(given, table, field_sizes=sizes, sparse=w.sparse))

    def gather(self, given: Tensor, index_select: bool = False) -> Tensor:
        """The embeddings in plain PyTorch, by `F.embedding` or else by `index_select`."""
        if not self.tables:
            return given

        def embed(rows: Tensor, table: Tensor) -> Tensor:
            if index_select:
                return index_select_embedding(rows, table)
            return F.embedding(rows, table, sparse=self.workload.sparse)

        if self.op == "per_field":
            return torch.stack([embed(*each) for each in zip(given.unbind(1), self.tables, strict=True)], 1)
        x = embed(given + self.offsets, self.tables[0])
        return x if len(self.task.row) == 1 else x.unflatten(2, self.task.row)

    def peer(self, given: Tensor, index_select: bool = False) -> Tensor:
        return self.task.peer(self.gather(given, index_select))

    def passes(self, forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Sequence[Tensor]]:
        """A function from an input to the result and, after a backward pass, every gradient."""

        def masked(given: Tensor) -> Tensor:
            return forward(given) if self.mask is None else forward(given) * self.mask

        def forward_only(given: Tensor) -> Sequence[Tensor]:
            with torch.no_grad():
                return (masked(given),)

        def both_passes(given: Tensor) -> Sequence[Tensor]:
            result = masked(given)
            if self.upstream is None:
                # Off centre, or a bias's gradient could cancel to nothing but its rounding.
                self.upstream = result.new_empty(result.shape).normal_(mean=0.25)
            leaves = self.parameters if self.tables else (given, *self.parameters)
            gradients = torch.autograd.grad(result, leaves, self.upstream)
            return (result.detach(), *gradients)

        return both_passes if self.backward else forward_only
