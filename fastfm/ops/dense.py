"""A lookup's embeddings as a tensor."""

import torch
from torch import Tensor

from fastfm.dispatch.definition import Definition
from fastfm.dispatch.op import Op
from fastfm.lookups.lookup import Embeddings, Lookup


def _allocate(x: Embeddings, options: tuple, dtype: torch.dtype, saving: bool) -> list[Tensor]:
    return [torch.empty(*x.shape, dtype=dtype, device=x.device)]


_OP = Op(Definition("dense", ("x",), tuple, lambda x, options: x, _allocate, pools_jagged_bags=True))


def dense(x: Lookup) -> Tensor:
    """Run the gather: the `[B, F, D]` embeddings, differentiable."""
    return _OP((x,), (), x.dtype)


Lookup.dense = dense
