"""k-max pooling of `[outer, length, inner]`."""

from collections.abc import Sequence

from torch import Tensor

from fastfm.common.options import PoolOptions
from fastfm.common.pieces import pieces
from fastfm.fallback.selection import select, top_values, unselect
from fastfm.lookups.reading import part, sample_size


def evaluate(x: Tensor, options: PoolOptions) -> Tensor:
    return top_values(x, options.k, options.by_position, 1)


def forward(outputs: Sequence[Tensor], x: Tensor, options: PoolOptions) -> None:
    values, *saved = outputs
    # The CPU's selection divides a piece further by itself.
    for samples in pieces(x.shape[0], sample_size(x), x.device, cpu_scale=8):
        positions = part(saved[0], samples) if saved else None
        select(part(x, samples), part(values, samples), positions, options.by_position)


def backward(
    grad: Tensor, outputs: Sequence[Tensor], gradients: Sequence[Tensor], x: Tensor, options: PoolOptions
) -> None:
    for samples in pieces(x.shape[0], sample_size(x), x.device):
        unselect(part(grad, samples), part(outputs[1], samples), part(gradients[0], samples).zero_())
