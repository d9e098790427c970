"""A layer of xDeepFM's compressed interaction network."""

import torch
from torch import Tensor

from fastfm.common.checks import autocast_dtype, check_companion, check_float_tensor
from fastfm.dispatch.definition import Definition
from fastfm.dispatch.op import Op
from fastfm.lookups.arguments import check_embeddings
from fastfm.lookups.lookup import Embeddings


def _plain(x: Tensor, hidden: Tensor | None, weight: Tensor, bias: Tensor | None, options: tuple) -> Tensor:
    products = x.mT[..., None] * (x if hidden is None else hidden).mT[:, :, None]  # [B, D, F, H]
    return torch.nn.functional.linear(products.flatten(2), weight.flatten(1), bias).mT.contiguous()


def _allocate(
    x: Embeddings,
    hidden: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    options: tuple,
    dtype: torch.dtype,
    saving: bool,
) -> list[Tensor]:
    batch, _, dim = x.shape
    return [torch.empty(batch, weight.shape[0], dim, dtype=dtype, device=x.device)]


_OP = Op(
    Definition(
        "cin",
        ("x", "hidden", "weight", "bias"),
        tuple,
        _plain,
        _allocate,
        weights=("weight", "bias"),
        temporary=lambda x, hidden, weight, *_: weight.shape[1:].numel() * x.shape[2] // 4,
    )
)


def cin(x: Embeddings, hidden: Tensor | None, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """One layer of xDeepFM's compressed interaction network, with no activation.

    Each field of `x` is multiplied elementwise by each feature map of `hidden`. Each of the O new maps is a
    weighted sum of those F * H products.

    Args:
        x: `[B, F, D]` embeddings, or a lookup.
        hidden: `[B, H, D]`, the result of the layer before; or None in the first layer, for `x` itself.
        weight, bias: `[O, F, H]` and `[O]`.

    Returns:
        `[B, O, D]`: the sum over f and h of `weight[o, f, h] * x[b, f] * hidden[b, h]`, plus `bias[o]`.

    Example:
        >>> x, hidden = torch.tensor([[[1., 2.], [3., 4.]]]), torch.tensor([[[10., 100.]]])
        >>> fastfm.cin(x, hidden, torch.ones(1, 2, 1))  # (1 + 3) * 10, and (2 + 4) * 100
        tensor([[[ 40., 600.]]])
    """
    batch, fields, dim = check_embeddings(x)
    width = fields
    if hidden is not None:
        check_float_tensor("hidden", hidden)
        width = hidden.shape[1] if hidden.ndim == 3 else width
        check_companion("hidden", hidden, (batch, width, dim), x.dtype)
    check_float_tensor("weight", weight)
    outputs = weight.shape[0] if weight.ndim else 1
    check_companion("weight", weight, (outputs, fields, width), x.dtype)
    if bias is not None:
        check_companion("bias", bias, (outputs,), x.dtype)
    return _OP((x, hidden, weight, bias), (), autocast_dtype(x.device, x.dtype))
