"""`conv_topk` through torch's own convolution: for its plain form, and for every backend's wide layers.

A wide layer runs a piece of the batch at a time, so that the unpooled convolution is never whole or saved.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import ConvOptions
from fastfm.common.pieces import pieces
from fastfm.lookups.ids import some_samples
from fastfm.lookups.lookup import Embeddings, Lookup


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


def _convolve_backward(
    grad: Tensor, image: Tensor, weight: Tensor, options: ConvOptions, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `convolve`'s image, weight and bias; only those that are wanted mean anything."""
    padded, zeros = _padded(image, weight.shape[2], options)
    geometry = (options.stride, 1), (zeros, 0), (options.dilation, 1)
    of_image, of_weight, of_bias = torch.ops.aten.convolution_backward(
        grad, padded, weight, weight.shape[:1], *geometry, False, (0, 0), 1, wanted
    )
    return of_image[:, :, : image.shape[2]] if wanted[0] else of_image, of_weight, of_bias


class WideConvolution(NamedTuple):
    """A backend's kernels around the convolution. Columns are `[outer, length, inner]`."""

    gather: Callable[[list[Tensor], Lookup], None]
    select: Callable[..., None]  # (out, positions, columns, by_position, activation)
    put_back: Callable[..., None]  # (columns' gradient, grad, result, positions, activation)

    def forward(
        self, outputs: list[Tensor], x: Embeddings, weight: Tensor, bias: Tensor | None, options: ConvOptions
    ) -> None:
        dtype = sum_dtype(x.dtype)
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        for samples, image in self._images(x, len(weight), options.length):
            convolved = convolve(image, weight, bias, options).contiguous().flatten(0, 1)
            out, positions, *_ = *(_columns(each, samples) for each in outputs), None
            self.select(out, positions, convolved, options.by_position, options.activation)

    def backward(
        self,
        grad: Tensor,
        outputs: Sequence[Any],
        gradients: Sequence[Any],
        x: Embeddings,
        weight: Tensor,
        options: ConvOptions,
        scatter: Callable[[Tensor, slice], None],
    ) -> None:
        """`scatter` takes the `[b, F, D]` gradient of some samples of a lookup."""
        wanted = [gradient is not None for gradient in gradients]
        weight = weight.to(sum_dtype(x.dtype))
        totals = [torch.zeros_like(weight), weight.new_zeros(len(weight))]
        for samples, image in self._images(x, len(weight), options.length):
            slopes = image.new_empty(len(image), len(weight), options.length, image.shape[3])
            saved = (_columns(each, samples) for each in (grad, *outputs))
            self.put_back(slopes.flatten(0, 1), *saved, options.activation)
            of_image, *of_parameters = _convolve_backward(slopes, image, weight, options, wanted)
            if wanted[0] and isinstance(x, Lookup):
                scatter(of_image[:, 0], samples)
            elif wanted[0]:
                gradients[0][samples] = of_image.reshape(len(image), *x.shape[1:])
            for total, part, want in zip(totals, of_parameters, wanted[1:], strict=True):
                if want:
                    total += part
        for gradient, total in zip(gradients[1:], totals, strict=True):
            if gradient is not None:
                gradient.copy_(total)

    def _images(self, x: Embeddings, filters: int, length: int) -> Iterator[tuple[slice, Tensor]]:
        """Each piece, and its `[b, C_in, H, D]` in the dtype of sums."""
        batch, *shape = x.shape
        dtype = sum_dtype(x.dtype)
        for samples in pieces(batch, max(math.prod(shape), filters * length * shape[-1]), x.device):
            piece = some_samples(x, samples)
            if isinstance(piece, Lookup):
                image = torch.empty(piece.shape, dtype=dtype, device=x.device)
                self.gather([image], piece)
            else:
                image = piece.to(dtype)
            yield samples, image if image.ndim == 4 else image[:, None]


def _columns(tensor: Any, samples: slice) -> Any:
    return None if tensor is None else tensor[samples].flatten(0, 1)
