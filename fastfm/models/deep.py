"""Models that end in a multilayer perceptron, whose layer widths are `hidden`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastfm.common.checks import as_int
from fastfm.lookups.arguments import first_order
from fastfm.lookups.lookup import Lookup
from fastfm.models.shallow import FM
from fastfm.nn import CCPMStack, FieldEmbedding
from fastfm.ops.fm import bi_interaction, fm
from fastfm.ops.pairwise import pairwise_dot


class MLP(nn.Sequential):
    """`[B, width]` to `[B]` through ReLU layers, on the device and in the dtype of `like`."""

    def __init__(self, width: int, hidden: Sequence[int], like: Tensor) -> None:
        super().__init__()
        if not isinstance(hidden, Iterable):
            raise TypeError(f"hidden must list a width for each layer, such as (256, 128), got {hidden!r}")
        for size in hidden:
            self.append(nn.Linear(width, as_int("each of hidden", size, 1))).append(nn.ReLU())
            width = size
        self.append(nn.Linear(width, 1, bias=False)).append(nn.Flatten(0)).to(like)


def _first_order_term(x: Lookup, linear: nn.Embedding | None) -> Tensor | float:
    weights = first_order(x, linear)
    return 0.0 if weights is None else weights.dense().sum((1, 2))


class NFM(FM):
    """The neural FM: an MLP over the bi-interaction vector, plus the first-order term."""

    def __init__(
        self,
        field_sizes: Iterable[int] | None = None,
        dim: int = 16,
        *,
        hidden: Sequence[int] = (128, 128),
        **options: Any,
    ) -> None:
        super().__init__(field_sizes, dim, **options)
        self.mlp = MLP(dim, hidden, self.bias)

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        x = self.embedding(ids, values)
        return self.mlp(bi_interaction(x)) + _first_order_term(x, self.linear) + self.bias


class DeepFM(FM):
    """An FM plus an MLP over the same embeddings, which are gathered once."""

    def __init__(
        self,
        field_sizes: Iterable[int] | None = None,
        dim: int = 16,
        *,
        hidden: Sequence[int] = (256, 128),
        **options: Any,
    ) -> None:
        super().__init__(field_sizes, dim, **options)
        self.mlp = MLP(self.embedding.num_fields * dim, hidden, self.bias)

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        x = self.embedding(ids, values)
        rows = x.dense()
        return fm(rows, first_order(x, self.linear)) + self.mlp(rows.flatten(1)) + self.bias


class PNN(nn.Module):
    """The inner-product network: an MLP over the embeddings and the dot product of every pair."""

    def __init__(
        self,
        field_sizes: Iterable[int] | None = None,
        dim: int = 16,
        *,
        hidden: Sequence[int] = (128, 128),
        **options: Any,
    ) -> None:
        super().__init__()
        self.embedding = FieldEmbedding(field_sizes, dim, **options)
        self.bias = nn.Parameter(self.embedding.weight.new_zeros(1))
        fields = self.embedding.num_fields
        self.mlp = MLP(fields * dim + math.comb(fields, 2), hidden, self.bias)

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        rows = self.embedding(ids, values).dense()
        return self.mlp(torch.cat([rows.flatten(1), pairwise_dot(rows)], 1)) + self.bias


class CCPM(FM):
    """The convolutional click prediction model: an MLP over a `fastfm.nn.CCPMStack`.

    `linear=False` leaves out the first-order term, as the paper does.
    """

    def __init__(
        self,
        field_sizes: Iterable[int] | None = None,
        dim: int = 16,
        *,
        channels: Sequence[int] = (4, 4),
        heights: Sequence[int] = (6, 5),
        k: Sequence[int] | None = None,
        activation: str | None = "tanh",
        padding: str | int = "same",
        order: str = "value",
        hidden: Sequence[int] = (256,),
        linear: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(field_sizes, dim, **options)
        if not linear:
            self.register_module("linear", None)
        self.stack = CCPMStack(
            self.embedding.num_fields,
            channels,
            heights,
            k=k,
            activation=activation,
            padding=padding,
            order=order,
        ).to(self.bias)
        self.mlp = MLP(channels[-1] * self.stack.k[-1] * dim, hidden, self.bias)

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        x = self.embedding(ids, values)
        return self.mlp(self.stack(x).flatten(1)) + _first_order_term(x, self.linear) + self.bias
