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
    """`[B, O, D]`: the sum over f and h of `weight[o, f, h] * x[b, f, d] * hidden[b, h, d]`, plus `bias[o]`.

    Args:
        x: `[B, F, D]` embeddings, or a lookup.
        hidden: `[B, H, D]`, the layer before; or None in the first layer, for `x` itself.
        weight, bias: `[O, F, H]` and `[O]`.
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
