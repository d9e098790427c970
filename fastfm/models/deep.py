"""Models that end in a multilayer perceptron, whose layer widths are `hidden`.

`dropout` acts after each of its ReLUs, in training mode.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fastfm.common.checks import as_int
from fastfm.common.torch_internals import children_of
from fastfm.lookups.arguments import first_order
from fastfm.models.candidates import ScoresCandidates
from fastfm.models.shallow import FM, checked_dropout, drawn_like, first_order_term
from fastfm.nn import CCPMStack, FieldEmbedding
from fastfm.ops.cin import cin
from fastfm.ops.fm import bi_interaction, fm
from fastfm.ops.pairwise import pairwise_dot


class MLP(nn.Sequential):
    """`[B, width]` to `[B]` through ReLU layers, on the device and in the dtype of `like`."""

    def __init__(self, width: int, hidden: Sequence[int], like: Tensor, dropout: float = 0.0) -> None:
        super().__init__()
        sizes, dropout = _widths("hidden", hidden), checked_dropout(dropout)
        # Dropout layers take no number, so that `state_dict` has the same keys with them and without.
        for at, size in enumerate(sizes):
            self.add_module(str(2 * at), nn.Linear(width, size))
            self.add_module(str(2 * at + 1), nn.ReLU())
            if dropout:
                self.add_module(f"dropout{at}", nn.Dropout(dropout))
            width = size
        self.add_module(str(2 * len(sizes)), nn.Linear(width, 1, bias=False))
        self.add_module(str(2 * len(sizes) + 1), nn.Flatten(0))
        self.to(like)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):  # nn.Sequential would pass the layers to this class's constructor
            return nn.Sequential(OrderedDict(list(children_of(self).items())[index]))
        return super().__getitem__(index)


def _widths(name: str, given: Sequence[int]) -> list[int]:
    if not isinstance(given, Iterable):
        raise TypeError(f"{name} must list a width for each layer, such as (256, 128), got {given!r}")
    return [as_int(f"each of {name}", size, 1) for size in given]


class NFM(FM):
    """The neural FM: an MLP over `fastfm.bi_interaction`'s `[B, dim]` result, plus the first-order term.

    It maps `[B, F]` ids to `[B]` logits. `hidden` lists the MLP's widths, and `dropout` follows each ReLU.
    Other arguments are those of `fastfm.nn.FieldEmbedding`.

    Example:
        >>> model = fastfm.models.NFM([100, 20, 5], dim=8, hidden=(32, 16))
        >>> model(torch.tensor([[99, 3, 0], [12, 19, 4]])).shape
        torch.Size([2])
    """

    def __init__(
        self,
        field_sizes: Iterable[int] | None = None,
        dim: int = 16,
        *,
        hidden: Sequence[int] = (128, 128),
        dropout: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(field_sizes, dim, **options)
        self.mlp = MLP(dim, hidden, self.bias, dropout)

    def forward(self, ids: Tensor, values: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        x = self.embedding(ids, values, offsets)
        return self.mlp(bi_interaction(x)) + first_order_term(x, self.linear) + self.bias


class DeepFM(FM):
    """An FM plus an MLP over the same embeddings, which are gathered once.

    It maps `[B, F]` ids to `[B]` logits. `hidden` lists the MLP's widths, and `dropout` follows each ReLU.
    Other arguments are those of `fastfm.nn.FieldEmbedding`.

    Example:
        >>> model = fastfm.models.DeepFM([100, 20, 5], dim=8, hidden=(32, 16), dropout=0.2)
        >>> model(torch.tensor([[99, 3, 0], [12, 19, 4]])).shape
        torch.Size([2])
    """

    def __init__(
        self,
        field_sizes: Iterable[int] | None = None,
        dim: int = 16,
        *,
        hidden: Sequence[int] = (256, 128),
        dropout: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(field_sizes, dim, **options)
        self.mlp = MLP(self.embedding.num_fields * dim, hidden, self.bias, dropout)

    def forward(self, ids: Tensor, values: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        x = self.embedding(ids, values, offsets)
        rows = x.dense()
        return fm(rows, first_order(x, self.linear)) + self.mlp(rows.flatten(1)) + self.bias


class xDeepFM(FM):
    """A compressed interaction network and an MLP over the same embeddings, plus the first-order term.

    It maps `[B, F]` ids to `[B]` logits. `channels` lists the feature maps of each `fastfm.cin` layer. Every
    map, summed over D, feeds the logit. Other arguments are those of `DeepFM`.

    Example:
        >>> model = fastfm.models.xDeepFM([100, 20, 5], dim=8, channels=(6, 4), hidden=(32,))
        >>> model(torch.tensor([[99, 3, 0], [12, 19, 4]])).shape
        torch.Size([2])
    """

    def __init__(
        self,
        field_sizes: Iterable[int] | None = None,
        dim: int = 16,
        *,
        channels: Sequence[int] = (32, 32),
        hidden: Sequence[int] = (256, 128),
        dropout: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(field_sizes, dim, **options)
        fields, sizes = self.embedding.num_fields, _widths("channels", channels)
        if not sizes:
            raise ValueError(f"channels must list at least one layer, got {channels!r}")
        self.cin = nn.ParameterList(
            drawn_like(self.bias, (size, fields, before), fields * before)
            for before, size in pairwise([fields, *sizes])
        )
        self.output = drawn_like(self.bias, (sum(sizes),), sum(sizes))
        self.mlp = MLP(fields * dim, hidden, self.bias, dropout)

    def forward(self, ids: Tensor, values: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        x = self.embedding(ids, values, offsets)
        rows, maps, pooled = x.dense(), None, []
        for weight in self.cin:
            maps = cin(rows, maps, weight)
            pooled.append(maps.sum(2))
        logits = (torch.cat(pooled, 1) * self.output).sum(1) + self.mlp(rows.flatten(1))
        return logits + first_order_term(x, self.linear) + self.bias


class PNN(ScoresCandidates, nn.Module):
    """The inner-product network: an MLP over the embeddings and the dot product of every pair.

    It maps `[B, F]` ids to `[B]` logits, with no first-order term. Its arguments are those of `DeepFM`.

    Example:
        >>> model = fastfm.models.PNN([100, 20, 5], dim=8, hidden=(32,))
        >>> model.mlp[0].in_features  # three embeddings of width 8, and three pairs
        27
        >>> model(torch.tensor([[99, 3, 0], [12, 19, 4]])).shape
        torch.Size([2])
    """

    def __init__(
        self,
        field_sizes: Iterable[int] | None = None,
        dim: int = 16,
        *,
        hidden: Sequence[int] = (128, 128),
        dropout: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__()
        self.embedding = FieldEmbedding(field_sizes, dim, **options)
        self.bias = nn.Parameter(self.embedding.weight.new_zeros(1))
        fields = self.embedding.num_fields
        self.mlp = MLP(fields * dim + math.comb(fields, 2), hidden, self.bias, dropout)

    def forward(self, ids: Tensor, values: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        rows = self.embedding(ids, values, offsets).dense()
        return self.mlp(torch.cat([rows.flatten(1), pairwise_dot(rows)], 1)) + self.bias


class CCPM(FM):
    """The convolutional click prediction model: an MLP over a `fastfm.nn.CCPMStack`.

    It maps `[B, F]` ids to `[B]` logits. `channels`, `heights`, `k`, `activation`, `padding` and `order` go
    to the stack. `linear=False` leaves out the first-order term, as the paper does. Other arguments are
    those of `DeepFM`.

    Example:
        >>> model = fastfm.models.CCPM([50] * 10, dim=8, channels=(4, 4), heights=(6, 5))
        >>> model(torch.randint(50, (2, 10))).shape
        torch.Size([2])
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
        dropout: float = 0.0,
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
        self.mlp = MLP(channels[-1] * self.stack.k[-1] * dim, hidden, self.bias, dropout)

    def forward(self, ids: Tensor, values: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        x = self.embedding(ids, values, offsets)
        return self.mlp(self.stack(x).flatten(1)) + first_order_term(x, self.linear) + self.bias
