"""`conv_topk`'s convolution through torch's own, for both backends."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfm.common.options import ConvOptions


def _padded(image: Tensor, height: int, options: ConvOptions) -> tuple[Tensor, int]:
    """The image, and the rows of zeros that conv2d is to put on each side of it.

    conv2d pads both sides alike, so the image is copied only where the zeros below outnumber those above.
    """
    needed = (options.length - 1) * options.stride + (height - 1) * options.dilation + 1
    if not image.shape[2]:  # conv2d refuses an image without rows
        return F.pad(image, (0, 0, 0, needed)), 0
    missing = needed - image.shape[2] - 2 * options.top
    return F.pad(image, (0, 0, 0, missing)) if missing > 0 else image, options.top


def convolve(image: Tensor, weight: Tensor, bias: Tensor | None, options: ConvOptions) -> Tensor:
    """`[b, C_in, H, D]` to `[b, C_out, options.length, D]`. All three tensors have one dtype."""
    padded, zeros = _padded(image, weight.shape[2], options)
    return F.conv2d(padded, weight, bias, (options.stride, 1), (zeros, 0), (options.dilation, 1))


def convolve_backward(
    grad: Tensor, image: Tensor, weight: Tensor, options: ConvOptions, wanted: tuple[bool, bool, bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of `convolve`'s image, weight and bias, each None unless wanted."""
    padded, zeros = _padded(image, weight.shape[2], options)
    geometry = (options.stride, 1), (zeros, 0), (options.dilation, 1)
    gradients = torch.ops.aten.convolution_backward(
        grad, padded, weight, weight.shape[:1], *geometry, False, (0, 0), 1, wanted
    )
    of_image, of_weight, of_bias = (
        each if want else None for each, want in zip(gradients, wanted, strict=True)
    )
    return None if of_image is None else of_image[:, :, : image.shape[2]], of_weight, of_bias
