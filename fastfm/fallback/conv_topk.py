"""CCPM's layer."""

import torch

from fastfm.convolution import convolve, convolve_backward
from fastfm.fallback.selection import select
from fastfm.rows import EVERY_SAMPLE, read
from fastfm.scatter import deliver


def _image(x):
    return read(x)[:, None] if len(x.shape) == 3 else read(x)


def _layer(x, weight, bias, options):
    sums = convolve(_image(x), read(weight), None if bias is None else read(bias), options)
    positions = select(sums, options.k, options.by_position, 2)
    selected = sums.gather(2, positions)
    return getattr(torch, options.activation)(selected) if options.activation else selected, positions


def evaluate(*operands):
    return _layer(*operands)[0]


def forward(outputs, *operands):
    for output, result in zip(outputs, _layer(*operands), strict=False):
        output.copy_(result)


def backward(grad, outputs, gradients, x, weight, bias, options):
    grad = read(grad)
    if options.activation == "tanh":
        grad = torch.ops.aten.tanh_backward(grad, read(outputs[0]))
    elif options.activation == "relu":
        grad = torch.ops.aten.threshold_backward(grad, read(outputs[0]), 0)
    sums = grad.new_zeros(*grad.shape[:2], options.length, grad.shape[3]).scatter_(2, outputs[1].long(), grad)
    wanted = tuple(each is not None for each in gradients)
    of_image, *rest = convolve_backward(sums, _image(x), read(weight), options, wanted)
    if of_image is not None:
        deliver(gradients[0], EVERY_SAMPLE, of_image.reshape(x.shape))
    for target, gradient in zip(gradients[1:], rest, strict=True):
        deliver(target, EVERY_SAMPLE, gradient)
