"""A lookup's embeddings as a tensor."""

import torch
from torch import Tensor

from fastfm.dispatch.op import Op
from fastfm.fallback.dense import evaluate
from fastfm.lookups.lookup import Lookup


def _allocate(x: Lookup, options: tuple, dtype: torch.dtype, saving_for: str | None) -> list[Tensor]:
    return [torch.empty(*x.shape, dtype=dtype, device=x.device)]


_OP = Op("dense", ("x",), tuple, _allocate, evaluate)


def dense(x: Lookup) -> Tensor:
    return _OP((x,), (), x.dtype)
