"""The factorization machine's sum over pairs."""

import torch
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import FMOptions
from fastfm.dispatch.definition import Definition
from fastfm.dispatch.op import Op
from fastfm.lookups.arguments import Tables, check_embeddings, first_order
from fastfm.lookups.lookup import Embeddings, Lookup

_SUMMED, _PER_DIM = FMOptions(per_dim=False), FMOptions(per_dim=True)


def set_products(x: Tensor, degree: int) -> Tensor:
    """`[B, D]`: the sum of the products of every `degree` distinct fields.

    Each field multiplies the sets before it. For pairs, the usual (sum^2 - sum of squares) / 2 would cancel.
    """
    ending_at = x
    for size in range(1, degree):
        ending_at = ending_at[:, :-1].cumsum(1) * x[:, size:]
    return ending_at.sum(1)


def _plain(x: Tensor, linear: Tensor | None, options: FMOptions) -> Tensor:
    pairs = set_products(x, 2)
    return pairs if options.per_dim else plus_first_order(pairs.sum(1), linear)


def plus_first_order(result: Tensor, linear: Tensor | None) -> Tensor:
    return result if linear is None else result + linear.sum((1, 2))


def _allocate(
    x: Embeddings, linear: Lookup | None, options: FMOptions, dtype: torch.dtype, saving: bool
) -> list[Tensor]:
    batch, _, dim = x.shape
    device = x.device
    shape: tuple[int, ...] = (batch, dim) if options.per_dim else (batch,)
    outputs = [torch.empty(*shape, dtype=dtype, device=device)]  # torch parses a tuple half as fast
    if saving:  # the sum over fields, as its largest term and the rest
        outputs.append(torch.empty(batch, 2, dim, dtype=sum_dtype(dtype), device=device))
    return outputs


_OP = Op(
    Definition(
        "fm", ("x", "linear"), FMOptions, _plain, _allocate, temporary=lambda x, *_: x.shape[1:].numel()
    )
)


def fm(x: Embeddings, linear: Tables | Lookup | None = None) -> Tensor:
    """The factorization machine: the sum of the dot products of all pairs of fields.

    Args:
        x: `[B, F, D]` embeddings (B samples, F fields, width D), or a lookup.
        linear: adds the first-order term, the sum of one weight for each id. Give `[V]` or `[V, 1]` weights,
            which are read with `x`'s ids and options, or a lookup of their own, which a tensor `x` requires.

    Returns:
        `[B]`: the sum over i < j of `x[b, i] @ x[b, j]`, plus the first-order term.

    Example:
        >>> table = torch.tensor([[1., 2.], [3., 4.], [5., 6.]])
        >>> fastfm.fm(table[None])  # the three pairs give 11, 17 and 39
        tensor([67.])
        >>> x = fastfm.lookup(torch.tensor([[0, 1, 2]]), table)
        >>> fastfm.fm(x, linear=torch.tensor([100., 200., 300.]))
        tensor([667.])
    """
    check_embeddings(x)
    return _OP((x, first_order(x, linear)), _SUMMED, x.dtype)


def bi_interaction(x: Embeddings) -> Tensor:
    """NFM's pooling: `fm` without the sum over the embedding's width.

    Args:
        x: `[B, F, D]` embeddings, or a lookup.

    Returns:
        `[B, D]`: the sum over fields i < j of the elementwise products `x[b, i] * x[b, j]`.

    Example:
        >>> x = torch.tensor([[[1., 2.], [3., 4.], [5., 6.]]])
        >>> fastfm.bi_interaction(x)  # 1*3 + 1*5 + 3*5, and 2*4 + 2*6 + 4*6
        tensor([[23., 44.]])
    """
    check_embeddings(x)
    return _OP((x, None), _PER_DIM, x.dtype)
