"""The attentional factorization machine's pooling."""

from numbers import Real

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfm.common.checks import check_companion, check_float_tensor, check_pair_fields, sum_dtype
from fastfm.common.noise import NOISE_BITS, noise_of
from fastfm.common.options import AFMOptions
from fastfm.dispatch.definition import Definition
from fastfm.dispatch.op import Op
from fastfm.lookups.arguments import check_embeddings
from fastfm.lookups.lookup import Embeddings


def draw_seeds(batch: int, device: torch.device) -> Tensor:
    """`[B]`, from torch's generator. A pair's dropout follows from its number and its sample's seed."""
    return torch.randint(2**31 - 1, (batch,), dtype=torch.int32, device=device)


def kept_pairs(seeds: Tensor, pairs: int, options: AFMOptions) -> Tensor:
    """`[B, P]`, bool: whether a pair is kept."""
    return noise_of(torch.arange(pairs, device=seeds.device), seeds[:, None]) >= options.threshold


def dropout_options(dropout: float) -> AFMOptions:
    if not isinstance(dropout, Real) or not 0 <= float(dropout) <= 1:
        raise ValueError(f"dropout must be a number from 0 to 1, got {dropout!r}")
    return AFMOptions(round(dropout * 2**NOISE_BITS))


def _plain(
    x: Tensor, weight: Tensor, bias: Tensor, projection: Tensor, seeds: Tensor | None, options: AFMOptions
) -> Tensor:
    i, j = torch.triu_indices(x.shape[1], x.shape[1], 1, device=x.device)
    products = x.index_select(1, i) * x.index_select(1, j)
    attention = (F.linear(products, weight, bias).relu() @ projection).softmax(1)
    if seeds is not None:
        attention = attention * kept_pairs(seeds, len(i), options) * options.scale
    return (attention[:, None] @ products)[:, 0]


def _allocate(
    x: Embeddings,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor,
    seeds: Tensor | None,
    options: AFMOptions,
    dtype: torch.dtype,
    saving: bool,
) -> list[Tensor]:
    batch, _, dim = x.shape
    outputs = [torch.empty(batch, dim, dtype=dtype, device=x.device)]
    if saving:  # the result before rounding, then the largest score and the softmax's sum relative to it
        outputs.append(torch.empty(batch, dim + 2, dtype=sum_dtype(dtype), device=x.device))
    return outputs


_OP = Op(
    Definition(
        "afm",
        ("x", "weight", "bias", "projection", "seeds"),
        AFMOptions,
        _plain,
        _allocate,
        weights=("weight", "bias", "projection"),
        temporary=lambda x, weight, *_: x.shape[1] ** 2 * max(weight.shape) // 2,
    )
)


def afm(x: Embeddings, weight: Tensor, bias: Tensor, projection: Tensor, *, dropout: float = 0.0) -> Tensor:
    """The attentional factorization machine's pooling: a weighted mean of the pairs' products.

    The pair of fields i < j has the product `p = x[b, i] * x[b, j]` and the score
    `projection @ relu(weight @ p + bias)`. Its attention is the softmax of the scores over a sample's pairs.

    Args:
        x: `[B, F, D]` embeddings, or a lookup.
        weight, bias, projection: `[A, D]`, `[A]` and `[A]`, for an attention network of width A.
        dropout: the chance that a pair's attention is zeroed; the others are scaled up. It follows torch's
            seed. Pass 0 when evaluating.

    Returns:
        `[B, D]`: the sum over the pairs of their attention times `p`.

    Example:
        >>> x = torch.tensor([[[1.], [2.], [4.]]])  # the products are 2, 4 and 8
        >>> weight, bias = torch.ones(1, 1), torch.zeros(1)
        >>> fastfm.afm(x, weight, bias, torch.zeros(1))  # equal scores give the mean
        tensor([[4.6667]])
        >>> fastfm.afm(x, weight, bias, torch.tensor([10.]))  # the largest score takes all the attention
        tensor([[8.]])
    """
    batch, fields, dim = check_embeddings(x)
    check_pair_fields(fields)
    check_float_tensor("weight", weight)
    if weight.ndim != 2 or not weight.shape[0]:
        raise ValueError(f"weight must be [A, {dim}], got shape {list(weight.shape)}")
    width = weight.shape[0]
    check_companion("weight", weight, (width, dim), x.dtype)
    check_companion("bias", bias, (width,), x.dtype)
    check_companion("projection", projection, (width,), x.dtype)
    options = dropout_options(dropout)
    seeds = draw_seeds(batch, x.device) if options.threshold else None
    return _OP((x, weight, bias, projection, seeds), options, x.dtype)
