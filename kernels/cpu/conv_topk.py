"""Convolution, top-k and activation: the choice between the two designs."""

from typing import Any

from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import ConvOptions
from fastfm.kernels.convolution import WideConvolution
from fastfm.kernels.cpu import conv_narrow, dense, kmax_pool
from fastfm.kernels.cpu.selection import declines_selection
from fastfm.kernels.cpu.sending import Sender
from fastfm.lookups.lookup import Embeddings, Lookup

_WIDE = WideConvolution(dense.forward, kmax_pool.select_columns, kmax_pool.put_back)


def _is_narrow(x: Embeddings, weight: Tensor, options: ConvOptions) -> bool:
    """Narrow while a sample's image, slopes and sums for the weights stay in the cache."""
    g = conv_narrow.geometry_of(weight.shape, x.shape[-2], options).held
    return g.filters * g.channels * g.height <= 2048 and (g.filters + g.channels) * g.rows <= 8192


def declines(x: Embeddings, weight: Tensor, bias: Tensor | None, options: ConvOptions) -> str | None:
    return declines_selection(options.k, options.length)


def forward(
    outputs: list[Tensor], x: Embeddings, weight: Tensor, bias: Tensor | None, options: ConvOptions
) -> None:
    (conv_narrow.forward if _is_narrow(x, weight, options) else _WIDE.forward)(
        outputs, x, weight, bias, options
    )


def backward(
    grad: Tensor,
    outputs: list[Tensor],
    gradients: list[Any],
    x: Embeddings,
    weight: Tensor,
    bias: Tensor | None,
    options: ConvOptions,
) -> None:
    if _is_narrow(x, weight, options):
        return conv_narrow.backward(grad, outputs, gradients, x, weight, options)
    sender = Sender(gradients[0] if isinstance(x, Lookup) else None, x, sum_dtype(x.dtype))
    _WIDE.backward(grad.contiguous(), outputs, gradients, x, weight, options, sender.add)
    sender.finish()
