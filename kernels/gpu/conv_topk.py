"""Convolution, top-k and activation: the choice between the two designs."""

from typing import Any

from torch import Tensor

from fastfm.common.options import ConvOptions
from fastfm.kernels.convolution import WideConvolution
from fastfm.kernels.gpu import conv_narrow, dense, kmax_pool
from fastfm.kernels.gpu.selection import max_k
from fastfm.lookups.ids import some_samples
from fastfm.lookups.lookup import Lookup

_WIDE = WideConvolution(dense.forward, kmax_pool.select, kmax_pool.put_back)


def _is_narrow(weight: Tensor, options: ConvOptions) -> bool:
    """Narrow while a thread's registers hold the window and the selection, and FMAs beat tensor cores."""
    filters, channels, height, _ = weight.shape
    window = height * options.dilation + 12 * options.stride
    fits = (
        options.k <= max_k(weight.itemsize == 8)
        and options.length <= 1024
        and height <= (16 if options.k <= 24 else 8)
        and min(window, 13 * height) <= 48
        and options.stride <= 8
    )
    return fits and channels <= 16 and filters * channels <= 256


def forward(
    outputs: list[Tensor], x: Tensor | Lookup, weight: Tensor, bias: Tensor | None, options: ConvOptions
) -> None:
    (conv_narrow.forward if _is_narrow(weight, options) else _WIDE.forward)(outputs, x, weight, bias, options)


def backward(
    grad: Tensor,
    outputs: list[Tensor],
    gradients: list[Any],
    x: Tensor | Lookup,
    weight: Tensor,
    bias: Tensor | None,
    options: ConvOptions,
) -> None:
    if _is_narrow(weight, options):
        return conv_narrow.backward(grad.contiguous(), outputs[0], outputs[1], gradients, x, weight, options)

    def scatter(of_image: Tensor, samples: slice) -> None:
        dense.scatter(of_image, gradients[0], some_samples(x, samples), samples.start)

    _WIDE.backward(grad.contiguous(), outputs, gradients, x, weight, options, scatter)
