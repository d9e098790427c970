"""Convolution, top-k and activation: the choice between the two designs."""

from typing import Any

from torch import Tensor

from fastfm.common.options import ConvOptions
from fastfm.kernels.gpu import conv_narrow, conv_wide
from fastfm.kernels.gpu.selection import max_k
from fastfm.lookups.lookup import Lookup


def _design(weight: Tensor, options: ConvOptions) -> Any:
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
    return conv_narrow if fits and channels <= 16 and filters * channels <= 256 else conv_wide


def forward(
    outputs: list[Tensor], x: Tensor | Lookup, weight: Tensor, bias: Tensor | None, options: ConvOptions
) -> None:
    positions = outputs[1] if len(outputs) == 2 else None
    _design(weight, options).forward(outputs[0], positions, x, weight, bias, options)


def backward(
    grad: Tensor,
    outputs: list[Tensor],
    gradients: list[Any],
    x: Tensor | Lookup,
    weight: Tensor,
    bias: Tensor | None,
    options: ConvOptions,
) -> None:
    _design(weight, options).backward(grad.contiguous(), *outputs, gradients, x, weight, options)
