"""`conv_topk` on many channels or tall columns: cuDNN, on tensor cores, then the selection kernel.

It runs a piece of the batch at a time, so the unpooled convolution is never whole and never saved.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import ConvOptions
from fastfm.common.pieces import pieces
from fastfm.kernels.convolution import convolve, convolve_backward
from fastfm.kernels.gpu import dense, kmax_pool
from fastfm.kernels.gpu.source import some_samples
from fastfm.lookups.lookup import Lookup


def _images(x: Tensor | Lookup, filters: int, length: int) -> Iterator[tuple[slice, Tensor]]:
    """Each piece, and its `[b, C_in, H, D]` in the dtype of sums."""
    batch, *shape = x.shape
    dtype = sum_dtype(x.dtype)
    for samples in pieces(batch, max(math.prod(shape), filters * length * shape[-1]), x.device):
        piece = some_samples(x, samples)
        if isinstance(piece, Lookup):
            image = torch.empty(piece.shape, dtype=dtype, device=x.device)
            dense.forward([image], piece)
        else:
            image = piece.to(dtype)
        yield samples, image if image.ndim == 4 else image[:, None]


def _columns(tensor: Any, samples: slice) -> Any:
    return None if tensor is None else tensor[samples].flatten(0, 1)


def forward(
    out: Tensor,
    positions: Tensor | None,
    x: Tensor | Lookup,
    weight: Tensor,
    bias: Tensor | None,
    options: ConvOptions,
) -> None:
    dtype = sum_dtype(x.dtype)
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    for samples, image in _images(x, len(weight), options.length):
        convolved = convolve(image, weight, bias, options).contiguous().flatten(0, 1)
        kmax_pool.select(
            _columns(out, samples),
            _columns(positions, samples),
            convolved,
            options.by_position,
            options.activation,
        )


def backward(
    grad: Tensor,
    result: Tensor | None,
    positions: Tensor,
    gradients: list[Any],
    x: Tensor | Lookup,
    weight: Tensor,
    options: ConvOptions,
) -> None:
    x_gradient, weight_gradient, bias_gradient = gradients
    wanted = (x_gradient is not None, weight_gradient is not None, bias_gradient is not None)
    weight = weight.to(sum_dtype(x.dtype))
    totals = [torch.zeros_like(weight), weight.new_zeros(len(weight))]
    for samples, image in _images(x, len(weight), options.length):
        slopes = image.new_empty(len(image), len(weight), options.length, image.shape[3])
        saved = (_columns(each, samples) for each in (grad, result, positions))
        kmax_pool.put_back(slopes.flatten(0, 1), next(saved), next(saved), next(saved), options.activation)
        of_image, *of_parameters = convolve_backward(slopes, image, weight, options, wanted)
        if of_image is not None and isinstance(x, Lookup):
            dense.scatter(of_image[:, 0], x_gradient, some_samples(x, samples), samples)
        elif of_image is not None:
            x_gradient[samples] = of_image.reshape(-1, *x.shape[1:])
        for total, part in zip(totals, of_parameters, strict=True):
            if part is not None:
                total += part
    for gradient, total in zip((weight_gradient, bias_gradient), totals, strict=True):
        if gradient is not None:
            gradient.copy_(total)
