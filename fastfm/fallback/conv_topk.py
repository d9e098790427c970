"""CCPM's layer, a piece of the batch at a time: the unpooled convolution never exists as a whole."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfm.common.options import ConvOptions
from fastfm.common.pieces import pieces
from fastfm.fallback import windows
from fastfm.fallback.selection import select, top_values, unselect
from fastfm.gradients.tables import deliver
from fastfm.kernels.convolution import convolve, convolve_backward
from fastfm.lookups.lookup import Embeddings
from fastfm.lookups.reading import EVERY_SAMPLE, part, read, sample_size


def _image(x: Embeddings, samples: slice) -> Tensor:
    rows = read(x, samples, by_field=True)
    return rows[:, None] if rows.ndim == 3 else rows


def _pieces(x: Embeddings, weight: Tensor, options: ConvOptions) -> Iterator[slice]:
    size = max(sample_size(x), weight.shape[0] * options.length * x.shape[-1])
    return pieces(x.shape[0], size, weight.device, cpu_scale=2)  # for the products and the sort's threads


def evaluate(x: Tensor, weight: Tensor, bias: Tensor | None, options: ConvOptions) -> Tensor:
    sums = convolve(_image(x, EVERY_SAMPLE), read(weight), None if bias is None else read(bias), options)
    selected = top_values(sums, options.k, options.by_position, 2)
    if options.activation is None:
        return selected
    return selected.tanh() if options.activation == "tanh" else selected.relu()


def forward(
    outputs: Sequence[Tensor], x: Embeddings, weight: Tensor, bias: Tensor | None, options: ConvOptions
) -> None:
    weight, bias = read(weight), None if bias is None else read(bias)
    convolution = windows.convolve if windows.applies(weight, options) else convolve
    for samples in _pieces(x, weight, options):
        sums = convolution(_image(x, samples), weight, bias, options)
        result, *saved = (part(output, samples) for output in outputs)
        selected = result if result.dtype == sums.dtype else torch.empty_like(result, dtype=sums.dtype)
        select(sums, selected, saved[0] if saved else None, options.by_position)
        if options.activation == "tanh":
            selected.tanh_()
        elif options.activation == "relu":
            selected.relu_()
        result.copy_(selected)


def backward(
    grad: Tensor,
    outputs: Sequence[Tensor],
    gradients: Sequence[Any],
    x: Embeddings,
    weight: Tensor,
    bias: Tensor | None,
    options: ConvOptions,
) -> None:
    wanted = (gradients[0] is not None, gradients[1] is not None, gradients[2] is not None)
    weight = read(weight)
    totals: list[Any] = [None, None]  # of the weight and the bias
    for samples in _pieces(x, weight, options):
        selected = read(grad, samples)
        if options.activation == "tanh":
            selected = torch.ops.aten.tanh_backward(selected, read(outputs[0], samples))
        elif options.activation == "relu":
            selected = torch.ops.aten.threshold_backward(selected, read(outputs[0], samples), 0)
        image, positions = _image(x, samples), part(outputs[1], samples)
        if windows.applies(weight, options):
            of_image, *parts = windows.convolve_backward(selected, positions, image, weight, options, wanted)
        else:
            zeros = selected.new_zeros(*selected.shape[:2], options.length, selected.shape[3])
            of_sums = unselect(selected, positions, zeros)
            of_image, *parts = convolve_backward(of_sums, image, weight, options, wanted)
        if of_image is not None:
            deliver(gradients[0], samples, of_image[:, 0] if len(x.shape) == 3 else of_image)
        totals = [each if total is None else total + each for total, each in zip(totals, parts, strict=True)]
    for target, total in zip(gradients[1:], totals, strict=True):
        deliver(target, EVERY_SAMPLE, total)
