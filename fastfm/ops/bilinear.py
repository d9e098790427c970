"""Pairs of fields that meet through a matrix. Most forms are large matrix products, which torch runs."""

import torch
from torch import Tensor

from fastfm.common.checks import autocast_dtype, check_choice, check_companion, check_pair_fields
from fastfm.common.options import BilinearOptions
from fastfm.dispatch.definition import Definition
from fastfm.dispatch.op import Op
from fastfm.lookups.arguments import check_embeddings
from fastfm.lookups.lookup import Embeddings, Lookup


def _plain(x: Tensor, weight: Tensor, options: BilinearOptions) -> Tensor:
    _, fields, dim = x.shape
    i, j = torch.triu_indices(fields, fields, 1, device=x.device)
    if options.per != "pair":
        left = x @ weight if options.per == "all" else torch.einsum("bfd,fde->bfe", x, weight)
        if options.reduce == "all":
            return (left[:, :-1].cumsum(1) * x[:, 1:]).sum((1, 2))
        if options.reduce == "pair":
            return torch.bmm(left, x.mT).flatten(1).index_select(1, i * fields + j)
        return left.index_select(1, i) * x.index_select(1, j)
    if options.reduce == "all":  # one block-triangular matrix, so that nothing is held for each pair
        blocks = weight.new_zeros(fields, fields, dim, dim).index_put((i, j), weight)
        flat = x.flatten(1)
        return ((flat @ blocks.transpose(1, 2).reshape(fields * dim, fields * dim)) * flat).sum(1)
    # By pair, then d, then sample: products and sums then run along the batch.
    columns = x.permute(1, 2, 0).contiguous()
    products = torch.bmm(weight.mT, columns.index_select(0, i)) * columns.index_select(0, j)
    return (products.sum(1).t() if options.reduce == "pair" else products.permute(2, 0, 1)).contiguous()


def _temporary(x: Tensor, weight: Tensor, options: BilinearOptions) -> int:
    lists_products = options.reduce == "none" or options == ("pair", "pair")
    return x.shape[1] ** 2 * x.shape[2] // 2 if lists_products else 1


def _allocate(
    x: Tensor, weight: Tensor, options: BilinearOptions, dtype: torch.dtype, saving: bool
) -> list[Tensor]:
    shape = (x.shape[0], weight.shape[0]) if options.reduce == "pair" else (x.shape[0],)
    return [torch.empty(*shape, dtype=dtype, device=x.device)]


_OP, _PAIR_MATRICES = (
    Op(Definition(name, ("x", "weight"), BilinearOptions, _plain, allocate, ("weight",), _temporary))
    for name, allocate in (("bilinear", None), ("pair_matrices", _allocate))
)


def bilinear(x: Embeddings, weight: Tensor, *, per: str = "pair", reduce: str = "all") -> Tensor:
    """`(x[b, i] @ W) * x[b, j]` for each pair of fields i < j, where W is a `[D, D]` matrix.

    Args:
        x: `[B, F, D]` embeddings, or a lookup.
        weight: the matrices, shaped as `per` says.
        per: "pair" takes `[P, D, D]`, a matrix for each pair. "field" takes `[F, D, D]`, and the pair (i, j)
            uses `weight[i]`. "all" takes one `[D, D]` matrix.
        reduce: "all" sums over the pairs and D (FmFM), "pair" over D alone (the outer-product network),
            and "none" over neither (FiBiNET).

    Returns:
        `[B]`, `[B, P]` or `[B, P, D]` respectively. The P pairs are in the order of `torch.triu_indices`.

    Example:
        >>> x = torch.tensor([[[1., 2.], [3., 4.]]])
        >>> swap = torch.tensor([[0., 1.], [1., 0.]])
        >>> fastfm.bilinear(x, swap, per="all", reduce="none")  # [2, 1] * [3, 4]
        tensor([[[6., 4.]]])
        >>> fastfm.bilinear(x, swap, per="all")
        tensor([10.])
    """
    _, fields, dim = check_embeddings(x)
    check_pair_fields(fields)
    check_choice("per", per, ("pair", "field", "all"))
    check_choice("reduce", reduce, ("all", "pair", "none"))
    count = {"pair": (fields * (fields - 1) // 2,), "field": (fields,), "all": ()}[per]
    check_companion("weight", weight, (*count, dim, dim), x.dtype)
    rows = x.dense() if isinstance(x, Lookup) else x
    op = _PAIR_MATRICES if per == "pair" and reduce != "none" else _OP
    return op((rows, weight), BilinearOptions(per, reduce), autocast_dtype(x.device, x.dtype))
