"""A lookup's embeddings as a tensor."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from fastfm.common.pieces import pieces
from fastfm.gradients.tables import TableGradients
from fastfm.lookups.lookup import Lookup
from fastfm.lookups.reading import part, read_into, sample_size


def _pieces(x: Lookup) -> Iterator[slice]:
    """Larger than usual on the CPU: no row is used twice, and each piece costs a call per table."""
    return pieces(x.shape[0], sample_size(x), x.device, cpu_scale=4)


def evaluate(x: Tensor, options: tuple) -> Tensor:
    return x


def forward(outputs: Sequence[Tensor], x: Lookup, options: tuple) -> None:
    for samples in _pieces(x):
        read_into(part(outputs[0], samples), x, samples)


def backward(
    grad: Tensor, outputs: Sequence[Tensor], gradients: Sequence[TableGradients], x: Lookup, options: tuple
) -> None:
    for samples in _pieces(x):
        gradients[0].add(samples, part(grad, samples), borrowed=True)
