"""Convolution, top-k and activation: the choice between the designs."""

from typing import Any, Literal

from torch import Tensor

from fastfm.common.options import ConvOptions
from fastfm.kernels.convolution import WideConvolution
from fastfm.kernels.gpu import conv_narrow, conv_wide, conv_wide_backward, dense, kmax_pool
from fastfm.kernels.gpu.selection import max_k
from fastfm.lookups.ids import some_samples
from fastfm.lookups.lookup import Lookup

# What runs a wide layer: `conv_wide`'s kernels where they hold it, or cuDNN and then a selection.
# benchmarks/test_ops.py times both.
WIDE_DESIGN: Literal["fused", "cudnn"] = "fused"

_CUDNN = WideConvolution(dense.forward, kmax_pool.select, kmax_pool.put_back)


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


def _is_fused(x: Tensor | Lookup, weight: Tensor, options: ConvOptions) -> bool:
    return WIDE_DESIGN == "fused" and conv_wide.holds(x, weight, options)


def forward(
    outputs: list[Tensor], x: Tensor | Lookup, weight: Tensor, bias: Tensor | None, options: ConvOptions
) -> None:
    if _is_narrow(weight, options):
        conv_narrow.forward(outputs, x, weight, bias, options)
    elif _is_fused(x, weight, options):
        conv_wide.forward(outputs, x, weight, bias, options)
    else:
        _CUDNN.forward(outputs, x, weight, bias, options)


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
    if _is_fused(x, weight, options):
        return conv_wide_backward.backward(grad.contiguous(), outputs, gradients, x, weight, options)

    def scatter(of_image: Tensor, samples: slice) -> None:
        dense.scatter(of_image, gradients[0], some_samples(x, samples), samples.start)

    _CUDNN.backward(grad.contiguous(), outputs, gradients, x, weight, options, scatter)
