"""`conv_topk`'s convolution on the CPU, as matrix products over overlapping views.

With an image laid out as `[H, C_in, b * D]`, the rows under the filter at one position are one matrix,
`[height * C_in, b * D]`, and the next position's begins a row further on. Nothing is unfolded, and unlike in
a banded product no value meets a zero that could turn an infinity into NaN. It takes a stride and a
dilation of 1; `fastfm.kernels.convolution` does the rest.
"""

import torch
from torch import Tensor

from fastfm.common.options import ConvOptions
from fastfm.fallback.precision import has_exact_cpu_matmul
from fastfm.fallback.selection import unselect


def applies(weight: Tensor, options: ConvOptions) -> bool:
    return options.stride == options.dilation == 1 and has_exact_cpu_matmul(weight)


def _windows(rows: Tensor, height: int) -> Tensor:
    """`[H, C, b, D]`, contiguous, as `[H - height + 1, height * C, b * D]`."""
    size, channels, batch, dim = rows.shape
    width = batch * dim
    return rows.as_strided((size - height + 1, height * channels, width), (channels * width, width, 1))


def _as_image(rows: Tensor) -> Tensor:
    return rows.permute(2, 1, 0, 3)


def _image_windows(image: Tensor, height: int, options: ConvOptions) -> Tensor:
    batch, channels, size, dim = image.shape
    rows = image.new_empty(options.length + height - 1, channels, batch, dim)
    above, inside, below = rows.tensor_split((options.top, options.top + size))
    above.zero_()
    below.zero_()
    _as_image(inside).copy_(image)
    return _windows(rows, height)


def _slide(filters: Tensor, windows: Tensor, like: Tensor) -> Tensor:
    """Apply `[C_out, height, C_in]` to every window, giving an image with the batch and width of `like`."""
    count, channels = windows.shape[0], filters.shape[0]
    sums = torch.bmm(filters.flatten(1).expand(count, -1, -1), windows)
    return _as_image(sums.view(count, channels, like.shape[0], like.shape[3]))


def convolve(image: Tensor, weight: Tensor, bias: Tensor | None, options: ConvOptions) -> Tensor:
    sums = _slide(weight.squeeze(3).mT, _image_windows(image, weight.shape[2], options), image)
    return sums if bias is None else sums.add_(bias[:, None, None])


def convolve_backward(
    grad: Tensor,
    positions: Tensor,
    image: Tensor,
    weight: Tensor,
    options: ConvOptions,
    wanted: tuple[bool, bool, bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of `convolve`'s image, weight and bias, from that of its values at `positions`."""
    filters, channels, height, _ = weight.shape
    batch, _, size, dim = image.shape
    # Image row i reached the results from i - behind to i + top. Those that do not exist get zeros.
    behind = height - 1 - options.top
    margin = max(behind, 0)
    rows = grad.new_zeros(options.length + 2 * margin, filters, batch, dim)
    sums = rows[margin : margin + options.length]
    unselect(grad, positions, _as_image(sums))
    of_image = of_weight = of_bias = None
    if wanted[0]:
        reached = rows.narrow(0, margin - behind, size + height - 1)
        of_image = _slide(weight.squeeze(3).flip(2).permute(1, 2, 0), _windows(reached, height), image)
    if wanted[1]:
        windows = _image_windows(image, height, options).mT
        if height * channels <= batch * dim:
            summed = torch.bmm(sums.flatten(2), windows).sum(0)
        else:  # a product per position would take more memory than `sums`
            summed = weight.new_zeros(filters, height * channels).addbmm_(sums.flatten(2), windows)
        of_weight = summed.view(filters, height, channels, 1).transpose(1, 2)
    if wanted[2]:
        of_bias = grad.flatten(2).sum(2).sum(0)
    return of_image, of_weight, of_bias
