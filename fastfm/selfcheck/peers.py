"""Each op as it is usually written in plain PyTorch, with care for speed."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def index_select_embedding(rows: Tensor, table: Tensor) -> Tensor:
    """`F.embedding` with another backward pass, which adds rows without sorting them."""
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def bi_interaction(x: Tensor) -> Tensor:
    return 0.5 * (x.sum(1).square() - x.square().sum(1))


def fm(x: Tensor) -> Tensor:
    return bi_interaction(x).sum(1)


def pair_positions(fields: int, device: torch.device) -> Tensor:
    """`[P]`: where the pairs i < j lie in a flattened `[F, F]` matrix."""
    i, j = torch.triu_indices(fields, fields, 1, device=device)
    return i * fields + j


def _gram(x: Tensor) -> Tensor:
    return torch.bmm(x, x.transpose(1, 2)).flatten(1)


def pairwise_dot(x: Tensor, pairs: Tensor, first: Tensor | None = None) -> Tensor:
    return _gram(x if first is None else torch.cat([first[:, None], x], 1)).index_select(1, pairs)


def fwfm(x: Tensor, pairs: Tensor, pair_weight: Tensor) -> Tensor:
    """Spreads the weights over a matrix, which is cheaper than picking the pairs of each sample."""
    return _gram(x) @ pair_weight.new_zeros(x.shape[1] ** 2).scatter(0, pairs, pair_weight)


def ffm(x: Tensor, above_diagonal: Tensor) -> Tensor:
    """`x` is `[B, F, F, D]`, from one wide table, and `above_diagonal` an `[F, F]` mask of floats."""
    return ((x * x.transpose(1, 2)).sum(3) * above_diagonal).sum((1, 2))


def triples(x: Tensor) -> Tensor:
    """By Newton's identities, from the sums of powers."""
    total, squares = x.sum(1), x.square()
    return (total**3 - 3 * total * squares.sum(1) + 2 * (squares * x).sum(1)).sum(1) / 6


def pair_products(x: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return x.index_select(1, i) * x.index_select(1, j)


def afm(x: Tensor, i: Tensor, j: Tensor, weight: Tensor, bias: Tensor, projection: Tensor) -> Tensor:
    products = pair_products(x, i, j)
    attention = (F.linear(products, weight, bias).relu() @ projection).softmax(1)
    return (attention[..., None] * products).sum(1)


def cin(x: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv1d((x[:, :, None] * hidden[:, None]).flatten(1, 2), weight.flatten(1)[..., None], bias)


def kmax_pool(x: Tensor, k: int, dim: int, order: str) -> Tensor:
    if order == "value":
        return x.topk(k, dim).values
    return x.gather(dim, x.topk(k, dim, sorted=False).indices.sort(dim).values)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: str) -> Tensor:
    reach = weight.shape[2] - 1
    if padding == "same" and reach % 2:
        x = F.pad(x, (0, 0, 0, 1))
    return F.conv2d(x, weight, bias, padding=(reach if padding == "full" else reach // 2, 0))


def ccpm(x: Tensor, layers: Sequence[tuple[Tensor, Tensor, int]], padding: str, order: str) -> Tensor:
    """`layers` holds each one's weight, bias and k. The tanh runs on the selected values alone."""
    x = x[:, None]
    for weight, bias, k in layers:
        x = kmax_pool(convolve(x, weight, bias, padding), k, 2, order).tanh()
    return x
