"""The interaction layers that several libraries have, each under its own names."""

from collections.abc import Callable, Iterable
from math import comb
from typing import Any

import torch
from torch import Tensor, nn

from fastfm.common.checks import is_autocasting
from fastfm.common.torch_internals import children_of, is_intercepted, weight_of
from fastfm.ops.afm import afm
from fastfm.ops.bilinear import bilinear
from fastfm.ops.cin import cin
from fastfm.ops.fm import bi_interaction, fm
from fastfm.ops.pairwise import pairwise_dot

# The libraries' `bilinear_type`, as `bilinear`'s `per`.
PER = {"all": "all", "each": "field", "interaction": "pair"}
PER |= {f"field_{name}": per for name, per in PER.items()}

CROSS = "a cross network is matrix products, which torch already runs well"
ATTENTION = "fastfm has no op for attention between fields or over a sequence"
SENET = "it scales each field by a small network's output, so there are no pairs to fuse"
NO_OP = "fastfm has no op for its interaction"
ATTENTION_DROPOUT = "it has dropout on the attention, where afm would draw another mask than torch does"


def unautocast(op: Callable[..., Tensor], x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """`op` for a layer that ends by multiplying and summing, which autocast leaves in full precision."""
    if not is_autocasting(x.device):
        return op(x, *arguments, **options)
    with torch.autocast(x.device.type, enabled=False):
        return op(x, *arguments, **options)


def has_pairs(x: Tensor, weight: Tensor) -> bool:
    """Whether `x` is `[B, F, D]` with a pair of fields, in the weight's dtype."""
    return x.ndim == 3 and x.shape[1] > 1 and x.dtype == weight.dtype


def pair_sum(x: Tensor, over_width: bool) -> Tensor | None:
    """The usual FM layer: `[B, 1]` if summed over the width too, else `[B, D]`."""
    if x.ndim != 3:
        return None
    return fm(x).unsqueeze(1) if over_width else bi_interaction(x)


def pair_dots(x: Tensor) -> Tensor:
    return unautocast(pairwise_dot, x)


def through_matrices(x: Tensor, weight: Tensor, per: str, reduce: str) -> Tensor | None:
    """`bilinear`, if the layer's matrices are for these fields."""
    if not has_pairs(x, weight):
        return None
    _, fields, dim = x.shape
    count = {"pair": (comb(fields, 2),), "field": (fields,), "all": ()}[per]
    fits = weight.shape == (*count, dim, dim)
    return unautocast(bilinear, x, weight, per=per, reduce=reduce) if fits else None


def kernel_obstacle(layer: Any) -> str | None:
    return "kernel_type='vec' has no matrices to fuse" if layer.kernel_type == "vec" else None


def outer_products(x: Tensor, kernel: Tensor) -> Tensor | None:
    """Outer PNN's `[B, P]`. `kernel` is `[D of j, P, D of i]`, or `[P, 1]` for a number per pair."""
    if kernel.ndim == 3:
        return through_matrices(x, kernel.permute(1, 2, 0), "pair", "pair")
    return pair_dots(x) * kernel.t() if has_pairs(x, kernel) and kernel.shape[1] == 1 else None


def linears_obstacle(linears: Iterable[Any], bias: bool) -> str | None:
    for each in linears:
        if type(each) is not nn.Linear or is_intercepted(each) or (each.bias is not None) != bias:
            return "one of its nn.Linear layers has a hook, another class or another bias"
    return None


def members(holder: Any) -> list[Any]:
    """The layers of an `nn.ModuleList` or `nn.ModuleDict`, or else `holder` alone."""
    is_many = isinstance(holder, (nn.ModuleList, nn.ModuleDict))
    return list(children_of(holder).values()) if is_many else [holder]


def through_linears(x: Tensor, holder: Any, kind: str) -> Tensor | None:
    """FiBiNET's `[B, P, D]`, where each matrix is an `nn.Linear`."""
    per, weights = PER[kind], [weight_of(each) for each in members(holder)]
    if per == "field":  # the last field is never a pair's first, so the libraries give it no gradient
        weights[-1] = weights[-1].detach()
    return through_matrices(x, (weights[0] if per == "all" else torch.stack(weights)).mT, per, "none")


def attended(x: Tensor, weight: Tensor, bias: Tensor | None, projection: Tensor) -> Tensor | None:
    """AFM's `[B, D]`."""
    if not has_pairs(x, weight):
        return None
    return afm(x, weight, weight.new_zeros(len(weight)) if bias is None else bias, projection.flatten())


def convolutions_obstacle(holder: Any) -> str | None:
    for conv in members(holder):
        plain = type(conv) is nn.Conv1d and not is_intercepted(conv)
        if not plain or (conv.kernel_size, conv.stride, conv.padding, conv.groups) != ((1,), (1,), (0,), 1):
            return "one of its convolutions has a hook, another class or a window"
    return None


def compressed(
    x: Tensor,
    holder: Any,
    activation: Callable[[Tensor], Tensor] | None = None,
    halves: bool = False,
    hidden_first: bool = False,
) -> Tensor | None:
    """A whole CIN: `[B, maps]`, each summed over D.

    Args:
        holder: an `nn.Conv1d` for each layer, over the products of a field and a map of the layer before.
        halves: each layer but the last gives one half of its maps to the result, the other to the next.
        hidden_first: the products are listed map by map, and the first half goes on; else neither.
    """
    convs = members(holder)
    if x.ndim != 3 or convs[0].weight.shape[1] != x.shape[1] ** 2 or x.dtype != convs[0].weight.dtype:
        return None
    fields, hidden, pooled = x.shape[1], None, []
    for at, conv in enumerate(convs):
        weight = conv.weight.squeeze(2)
        weight = weight.unflatten(1, (-1, fields)).mT if hidden_first else weight.unflatten(1, (fields, -1))
        maps = cin(x, hidden, weight, conv.bias)
        hidden = maps = maps if activation is None else activation(maps)
        if halves and at < len(convs) - 1:
            first, second = maps.split(maps.shape[1] // 2, 1)
            hidden, maps = (first, second) if hidden_first else (second, first)
        pooled.append(maps.sum(2))
    return torch.cat(pooled, 1)


def relu_cin(layer: Any, x: Tensor) -> Tensor | None:
    """The CIN of torchfm and torch-rechub, which have the same attributes."""
    pooled = compressed(x, layer.conv_layers, torch.relu, layer.split_half)
    return None if pooled is None else layer.fc(pooled)
