"""The first-order term."""

from torch import Tensor

from fastfm.gradients.tables import TableGradients
from fastfm.lookups.lookup import Embeddings
from fastfm.lookups.reading import EVERY_SAMPLE, read


def with_first_order(result: Tensor, linear: Embeddings | None, samples: slice = EVERY_SAMPLE) -> Tensor:
    return result if linear is None else result + read(linear, samples).sum((1, 2))


def first_order_backward(grad: Tensor, target: TableGradients | None) -> None:
    if target is not None:
        target.add(EVERY_SAMPLE, grad.view(-1, 1, 1).expand(target.x.shape), borrowed=True)
