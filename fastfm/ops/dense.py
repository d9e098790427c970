"""A lookup's embeddings as a tensor."""

import torch
from torch import Tensor

from fastfm.fallback.dense import evaluate
from fastfm.gather import Lookup
from fastfm.ops.op import Op


def _allocate(x: Lookup, options: tuple, dtype: torch.dtype, saving_for: str | None) -> list[Tensor]:
    return [torch.empty(*x.shape, dtype=dtype, device=x.device)]


_OP = Op("dense", ("x",), tuple, _allocate, evaluate)


def dense(x: Lookup) -> Tensor:
    return _OP((x,), (), x.dtype)
