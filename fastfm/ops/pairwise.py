"""The dot product of every pair of fields, listed or weighted and summed."""

import torch
from torch import Tensor

from fastfm.common.checks import autocast_dtype, check_choice, check_companion, check_pair_fields
from fastfm.common.options import PairwiseOptions
from fastfm.dispatch.definition import Definition
from fastfm.dispatch.op import Op
from fastfm.lookups.arguments import Tables, check_embeddings, first_order
from fastfm.lookups.lookup import Embeddings, Lookup
from fastfm.ops.fm import plus_first_order


def _plain(
    x: Tensor,
    first: Tensor | None,
    pair_weight: Tensor | None,
    linear: Tensor | None,
    options: PairwiseOptions,
) -> Tensor:
    x = x if first is None else torch.cat([first[:, None], x], 1)
    fields, gap = x.shape[1], 0 if options.diagonal else 1
    indices, offset = (torch.tril_indices, -gap) if options.lower else (torch.triu_indices, gap)
    i, j = indices(fields, fields, offset, device=x.device)
    if pair_weight is None:
        return torch.bmm(x, x.mT).flatten(1).index_select(1, i * fields + j)
    mixing = pair_weight.new_zeros(fields, fields).index_put((i, j), pair_weight)
    return plus_first_order((torch.einsum("ij,bjd->bid", mixing, x) * x).sum((1, 2)), linear)


def _allocate(
    x: Embeddings,
    first: Tensor | None,
    pair_weight: Tensor | None,
    linear: Lookup | None,
    options: PairwiseOptions,
    dtype: torch.dtype,
    saving: bool,
) -> list[Tensor]:
    batch, fields, _ = x.shape
    fields += first is not None
    pairs = fields * (fields + 1 if options.diagonal else fields - 1) // 2
    return [torch.empty((batch, pairs) if pair_weight is None else (batch,), dtype=dtype, device=x.device)]


_OP = Op(
    Definition(
        "pairwise",
        ("x", "first", "pair_weight", "linear"),
        PairwiseOptions,
        _plain,
        _allocate,
        weights=("pair_weight",),
        temporary=lambda x, *_: x.shape[1] * max(x.shape[1:]),
    )
)


def pairwise_dot(
    x: Embeddings, *, first: Tensor | None = None, order: str = "triu", diagonal: bool = False
) -> Tensor:
    """The dot product of each pair of fields, as in DLRM and the inner-product network.

    Args:
        x: `[B, F, D]` embeddings, or a lookup.
        first: `[B, D]`, one more field that goes before the others, such as DLRM's dense features.
        order: list the pairs as `torch.triu_indices` ("triu") or `torch.tril_indices` ("tril") does.
        diagonal: also list each field's dot product with itself.

    Returns:
        `[B, P]`. For n fields, `first` included, P is n(n - 1) / 2, or n(n + 1) / 2 with `diagonal`.

    Example:
        >>> x = torch.tensor([[[1., 2.], [3., 4.], [5., 6.]]])
        >>> fastfm.pairwise_dot(x)  # the pairs (0, 1), (0, 2) and (1, 2)
        tensor([[11., 17., 39.]])
        >>> fastfm.pairwise_dot(x, first=torch.tensor([[1., 0.]]))
        tensor([[ 1.,  3.,  5., 11., 17., 39.]])
    """
    batch, fields, dim = check_embeddings(x)
    check_pair_fields(fields)
    check_choice("order", order, ("triu", "tril"))
    check_choice("diagonal", diagonal, (False, True))
    if first is not None:
        check_companion("first", first, (batch, dim), x.dtype)
    options = PairwiseOptions(order == "tril", bool(diagonal))
    return _OP((x, first, None, None), options, autocast_dtype(x.device, x.dtype))


def fwfm(x: Embeddings, pair_weight: Tensor, linear: Tables | Lookup | None = None) -> Tensor:
    """The field-weighted factorization machine: `fm` with a weight for each pair of fields.

    Args:
        x: `[B, F, D]` embeddings, or a lookup.
        pair_weight: `[F(F - 1) / 2]`, in the order of `torch.triu_indices`.
        linear: first-order weights, as in `fm`.

    Returns:
        `[B]`: `pairwise_dot(x) @ pair_weight`, plus the first-order term.

    Example:
        >>> x = torch.tensor([[[1., 2.], [3., 4.], [5., 6.]]])
        >>> fastfm.fwfm(x, torch.tensor([1., 0., 2.]))  # 1*11 + 0*17 + 2*39
        tensor([89.])
    """
    _, fields, _ = check_embeddings(x)
    check_pair_fields(fields)
    check_companion("pair_weight", pair_weight, (fields * (fields - 1) // 2,), x.dtype)
    operands = (x, None, pair_weight, first_order(x, linear))
    return _OP(operands, PairwiseOptions(False, False), autocast_dtype(x.device, x.dtype))
