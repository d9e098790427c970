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
    """Run the gather now, for code that needs the embeddings as a tensor, such as an MLP.

    Returns:
        `[B, F, D]`, or `[B, F, F, D]` for `ffm`'s tables, with gradients for the tables and for `values`.

    Example:
        >>> table = torch.tensor([[1., 2.], [3., 4.], [5., 6.]])
        >>> fastfm.lookup(torch.tensor([[2, 0]]), table).dense()
        tensor([[[5., 6.],
                 [1., 2.]]])
    """
    return _OP((x,), (), x.dtype)


Lookup.dense = dense
