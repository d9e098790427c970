"""The dot product of every pair of fields, listed or weighted and summed."""

import torch
from torch import Tensor

from fastfm.common.checks import autocast_dtype, check_choice, check_companion
from fastfm.common.options import PairwiseOptions
from fastfm.dispatch.op import Op
from fastfm.fallback.pairwise import evaluate
from fastfm.lookups.lookup import Embeddings, Lookup, Tables, check_embeddings, first_order


def _allocate(
    x: Embeddings,
    first: Tensor | None,
    pair_weight: Tensor | None,
    linear: Lookup | None,
    options: PairwiseOptions,
    dtype: torch.dtype,
    saving_for: str | None,
) -> list[Tensor]:
    batch, fields, _ = x.shape
    fields += first is not None
    pairs = fields * (fields + 1 if options.diagonal else fields - 1) // 2
    return [torch.empty((batch, pairs) if pair_weight is None else (batch,), dtype=dtype, device=x.device)]


_OP = Op("pairwise", ("x", "first", "pair_weight", "linear"), PairwiseOptions, _allocate, evaluate)


def pairwise_dot(
    x: Embeddings, *, first: Tensor | None = None, order: str = "triu", diagonal: bool = False
) -> Tensor:
    """`[B, P]`: each <x_i, x_j>.

    Args:
        x: `[B, F, D]` embeddings, or a lookup.
        first: `[B, D]`, joins as field 0 (DLRM's dense features).
        order: list the pairs as `torch.triu_indices` ("triu") or `torch.tril_indices` ("tril") does.
        diagonal: include each <x_i, x_i>.
    """
    batch, _, dim = check_embeddings(x)
    check_choice("order", order, ("triu", "tril"))
    check_choice("diagonal", diagonal, (False, True))
    if first is not None:
        check_companion("first", first, (batch, dim), x.dtype)
    options = PairwiseOptions(order == "tril", bool(diagonal))
    return _OP((x, first, None, None), options, autocast_dtype(x.device, x.dtype))


def fwfm(x: Embeddings, pair_weight: Tensor, linear: Tables | Lookup | None = None) -> Tensor:
    """`[B]`: `pairwise_dot(x) @ pair_weight`, plus the first-order term as in `fm`."""
    _, fields, _ = check_embeddings(x)
    check_companion("pair_weight", pair_weight, (fields * (fields - 1) // 2,), x.dtype)
    operands = (x, None, pair_weight, first_order(x, linear))
    return _OP(operands, PairwiseOptions(False, False), autocast_dtype(x.device, x.dtype))
