"""A lookup's embeddings as a tensor."""

from torch import Tensor

from fastfm.rows import EVERY_SAMPLE, read


def evaluate(x, options):
    return x


def forward(outputs, x, options):
    outputs[0].copy_(read(x))


def backward(grad: Tensor, outputs, gradients, x, options):
    gradients[0].add(EVERY_SAMPLE, grad.clone())
