"""The factorization machine's sum over pairs."""

import torch
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import FMOptions
from fastfm.dispatch.op import Op
from fastfm.fallback.fm import evaluate
from fastfm.lookups.lookup import Embeddings, Lookup, Tables, check_embeddings, first_order

_SUMMED, _PER_DIM = FMOptions(per_dim=False), FMOptions(per_dim=True)


def _allocate(
    x: Embeddings, linear: Lookup | None, options: FMOptions, dtype: torch.dtype, saving_for: str | None
) -> list[Tensor]:
    batch, _, dim = x.shape
    device = x.device
    shape: tuple[int, ...] = (batch, dim) if options.per_dim else (batch,)
    outputs = [torch.empty(*shape, dtype=dtype, device=device)]  # torch parses a tuple half as fast
    if saving_for is not None:  # the sum over fields, which the kernels keep in two parts
        shape = (batch, 2, dim) if saving_for == "triton" else (batch, dim)
        outputs.append(torch.empty(*shape, dtype=sum_dtype(dtype), device=device))
    return outputs


_OP = Op("fm", ("x", "linear"), FMOptions, _allocate, evaluate)


def fm(x: Embeddings, linear: Tables | Lookup | None = None) -> Tensor:
    """`[B]`: the sum over field pairs i < j of <x_i, x_j>, plus the first-order term.

    Args:
        x: `[B, F, D]` embeddings, or a lookup.
        linear: `[V]` or `[V, 1]` weights, read with `x`'s ids and options, or a lookup of their own.
    """
    check_embeddings(x)
    return _OP((x, first_order(x, linear)), _SUMMED, x.dtype)


def bi_interaction(x: Embeddings) -> Tensor:
    """`[B, D]`: the sum over field pairs i < j of x_i * x_j."""
    check_embeddings(x)
    return _OP((x, None), _PER_DIM, x.dtype)
