"""Finding the columns whose selection rounding cannot change."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastfm.selfcheck.peers import convolve, kmax_pool

MARGIN = 5e-6  # float32 sums that differ by this share of the largest keep their order in any summation


def untied(x: Tensor, k: int, dim: int, order: str, margin: Tensor | float = 0.0) -> Tensor:
    """Whether each column along `dim`, kept as size 1, has gaps above `margin` wherever order matters."""
    top = x.topk(min(k + 1, x.shape[dim]), dim).values.movedim(dim, 0)
    gaps = top[:-1] - top[1:]
    deciding = gaps if order == "value" else gaps[k - 1 :]
    return (deciding.movedim(0, dim) > margin).all(dim, keepdim=True)


@torch.no_grad()
def untied_ccpm(x: Tensor, layers: Sequence[tuple[Tensor, Tensor, int]], padding: str, order: str) -> Tensor:
    """`[B, 1, 1, D]`: where no channel of any layer has a near-tie. No layer mixes these columns."""
    hidden, found = x[:, None].float(), []
    for place, (weight, bias, k) in enumerate(layers):
        weight, bias = weight.float(), bias.float()
        sums = convolve(hidden, weight, bias, padding)
        margin = MARGIN * sums.abs().amax((1, 2), keepdim=True)
        if place:  # each of its inputs has been rounded to x's dtype
            reach = convolve(hidden.abs(), weight.abs(), None, padding).amax(2, keepdim=True)
            margin = margin + torch.finfo(x.dtype).eps / 2 * reach
        found.append(untied(sums, k, 2, order, margin))
        hidden = kmax_pool(sums, k, 2, order).tanh()
    return torch.cat(found, 1).all(1, keepdim=True)
