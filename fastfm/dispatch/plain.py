"""Running an op's plain PyTorch form: the "torch" backend, export, torch.func and second derivatives."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.pieces import pieces
from fastfm.dispatch.definition import Definition, without_autocast
from fastfm.dispatch.operands import Operand
from fastfm.lookups.ids import check_ids
from fastfm.lookups.lookup import Lookup
from fastfm.lookups.reading import read

IdGuard: TypeAlias = Callable[[Lookup], Lookup]  # returns one that is safe to read


def run_plain(
    op: Definition, operands: Sequence[Operand], options: tuple, dtype: torch.dtype, guard: IdGuard
) -> Tensor:
    """An eager call, which `check_ids` guards, runs on pieces of the batch. A traced one stays whole."""
    tensors = [_widened(x, guard) for x in operands]
    parts = []
    if guard is check_ids and op.temporary is not None:
        parts = pieces(len(tensors[0]), op.temporary(*tensors, options), tensors[0].device)
    if len(parts) <= 1:
        return without_autocast(op.plain, tensors[0], *tensors, options).to(dtype)
    # Unlike slicing, `split` has one backward for all the pieces.
    split = [
        [tensor] * len(parts) if tensor is None or name in op.weights else tensor.split(parts[0].stop)
        for name, tensor in zip(op.operands, tensors, strict=True)
    ]
    results = [without_autocast(op.plain, piece[0], *piece, options) for piece in zip(*split, strict=True)]
    return torch.cat(results).to(dtype)


def _widened(x: Operand, guard: IdGuard) -> Any:
    if isinstance(x, Lookup):
        return read(guard(x))
    return x.to(sum_dtype(x.dtype)) if x is not None and x.is_floating_point() else x
