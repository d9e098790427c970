"""Models with no multilayer perceptron."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fastfm.common.checks import as_int
from fastfm.lookups.arguments import first_order
from fastfm.lookups.lookup import Lookup
from fastfm.models.candidates import ScoresCandidates, Side
from fastfm.nn import FactorizationMachine
from fastfm.ops.afm import afm, dropout_options
from fastfm.ops.bilinear import bilinear
from fastfm.ops.ffm import ffm
from fastfm.ops.fm import fm
from fastfm.ops.hofm import hofm
from fastfm.ops.pairwise import fwfm


def first_order_term(x: Lookup, linear: nn.Embedding | Lookup | None) -> Tensor | float:
    weights = first_order(x, linear)
    return 0.0 if weights is None else weights.dense().sum((1, 2))


def checked_dropout(dropout: float) -> float:
    dropout_options(dropout)
    return float(dropout)


def drawn_like(like: Tensor, shape: tuple[int, ...], inputs: int) -> nn.Parameter:
    """Weights that start as those of an `nn.Linear` with so many inputs."""
    return nn.Parameter(like.new_empty(shape).uniform_(-(inputs**-0.5), inputs**-0.5))


class FM(ScoresCandidates, FactorizationMachine):
    """The factorization machine: a bias, a weight per id, and the dot product of every pair of fields.

    It maps `[B, F]` ids to `[B]` logits. Its arguments are those of `fastfm.nn.FieldEmbedding`.

    Example:
        >>> model = fastfm.models.FM([100, 20, 5], dim=8)
        >>> model(torch.tensor([[99, 3, 0], [12, 19, 4]])).shape
        torch.Size([2])
    """

    bias: nn.Parameter

    def __init__(self, field_sizes: Iterable[int] | None = None, dim: int = 16, **options: Any) -> None:
        super().__init__(field_sizes, dim, True, **options)

    forward = FactorizationMachine.forward  # named here, as `_side` holds for this one alone

    def _side(self, x: Lookup, linear: Lookup, own: list[int], others: list[int], leads: bool) -> Side:
        """From lookups of the fields `own`. The side that `leads` sets the layout of the vectors."""
        return Side(fm(x, linear), x.dense().sum(1))


class FFM(FM):
    """The field-aware FM: an id has F vectors of width `dim`, and uses the j-th when paired with field j.

    It maps `[B, F]` ids to `[B]` logits. Its arguments are those of `fastfm.nn.FieldEmbedding`.

    Example:
        >>> model = fastfm.models.FFM([100, 20, 5], dim=4)
        >>> model.embedding.weight.shape  # a row holds three vectors of width 4
        torch.Size([125, 12])
        >>> model(torch.tensor([[99, 3, 0], [12, 19, 4]])).shape
        torch.Size([2])
    """

    _fewest_contexts = 5  # a candidate's side has a vector for every pair of its field and a context's

    def __init__(self, field_sizes: Iterable[int] | None = None, dim: int = 4, **options: Any) -> None:
        sizes = None if field_sizes is None else tuple(field_sizes)
        fields = options.get("num_fields", 1) if sizes is None else len(sizes)
        super().__init__(sizes, as_int("num_fields", fields, 1) * as_int("dim", dim, 1), **options)

    def forward(self, ids: Tensor, values: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        return ffm(self.embedding(ids, values, offsets), self.linear) + self.bias

    def _side(self, x: Lookup, linear: Lookup, own: list[int], others: list[int], leads: bool) -> Side:
        rows = x.dense().unflatten(2, (self.embedding.num_fields, -1))  # [B, own, F, D]
        across = rows[:, :, others] if leads else rows[:, :, others].transpose(1, 2)
        return Side(ffm(rows[:, :, own], linear), across.flatten(1))


class FwFM(FM):
    """The field-weighted FM: a learned weight for each pair of fields, starting at 1.

    It maps `[B, F]` ids to `[B]` logits. Its arguments are those of `fastfm.nn.FieldEmbedding`.

    Example:
        >>> model = fastfm.models.FwFM([100, 20, 5], dim=8)
        >>> model.pair_weight.tolist()
        [1.0, 1.0, 1.0]
        >>> model(torch.tensor([[99, 3, 0], [12, 19, 4]])).shape
        torch.Size([2])
    """

    def __init__(self, field_sizes: Iterable[int] | None = None, dim: int = 16, **options: Any) -> None:
        super().__init__(field_sizes, dim, **options)
        self.pair_weight = nn.Parameter(self.bias.new_ones(math.comb(self.embedding.num_fields, 2)))

    def forward(self, ids: Tensor, values: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        return fwfm(self.embedding(ids, values, offsets), self.pair_weight, self.linear) + self.bias

    def _side(self, x: Lookup, linear: Lookup, own: list[int], others: list[int], leads: bool) -> Side:
        fields, device = self.embedding.num_fields, x.device
        weights = self.pair_weight.new_zeros(fields, fields)
        weights[*torch.triu_indices(fields, fields, 1, device=device)] = self.pair_weight
        weights = (weights + weights.T)[:, own]
        within = weights[own][*torch.triu_indices(len(own), len(own), 1, device=device)]
        vectors = x.dense() if leads else weights[others] @ x.dense()
        return Side(fwfm(x, within, linear), vectors.flatten(1))


class FmFM(FM):
    """The field-matrixed FM: a learned `[D, D]` matrix for each pair of fields, starting as the identity.

    It maps `[B, F]` ids to `[B]` logits. Its arguments are those of `fastfm.nn.FieldEmbedding`.

    Example:
        >>> model = fastfm.models.FmFM([100, 20, 5], dim=8)
        >>> model.pair_weight.shape
        torch.Size([3, 8, 8])
        >>> model(torch.tensor([[99, 3, 0], [12, 19, 4]])).shape
        torch.Size([2])
    """

    def __init__(self, field_sizes: Iterable[int] | None = None, dim: int = 16, **options: Any) -> None:
        super().__init__(field_sizes, dim, **options)
        pairs = math.comb(self.embedding.num_fields, 2)
        self.pair_weight = nn.Parameter(torch.diag_embed(self.bias.new_ones(pairs, dim)))

    def forward(self, ids: Tensor, values: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        x = self.embedding(ids, values, offsets)
        return bilinear(x, self.pair_weight) + first_order_term(x, self.linear) + self.bias


class HOFM(FM):
    """The higher-order FM: every set of 2 to `degree` fields interacts, through one embedding per id.

    It maps `[B, F]` ids to `[B]` logits. Each size of set has a learned weight, starting at 1. Other
    arguments are those of `fastfm.nn.FieldEmbedding`.

    Example:
        >>> model = fastfm.models.HOFM([100, 20, 5], dim=8, degree=3)  # pairs and triples
        >>> model(torch.tensor([[99, 3, 0], [12, 19, 4]])).shape
        torch.Size([2])
    """

    def __init__(
        self, field_sizes: Iterable[int] | None = None, dim: int = 16, *, degree: int = 3, **options: Any
    ) -> None:
        super().__init__(field_sizes, dim, **options)
        self.output = nn.Parameter(self.bias.new_ones(as_int("degree", degree, 2) - 1))

    def forward(self, ids: Tensor, values: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        x = self.embedding(ids, values, offsets)
        rows = x.dense()  # once: each op on the lookup would make a table gradient of its own
        terms = torch.stack([hofm(rows, degree) for degree in range(2, len(self.output) + 2)], 1)
        return (terms * self.output).sum(1) + first_order_term(x, self.linear) + self.bias


class AFM(FM):
    """The attentional FM: a network of width `attention` weighs the pairs of each sample.

    It maps `[B, F]` ids to `[B]` logits. `dropout` acts on the pairs' weights, in training mode. Other
    arguments are those of `fastfm.nn.FieldEmbedding`.

    Example:
        >>> model = fastfm.models.AFM([100, 20, 5], dim=8, attention=4, dropout=0.1)
        >>> model(torch.tensor([[99, 3, 0], [12, 19, 4]])).shape
        torch.Size([2])
    """

    def __init__(
        self,
        field_sizes: Iterable[int] | None = None,
        dim: int = 16,
        *,
        attention: int = 16,
        dropout: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(field_sizes, dim, **options)
        width, self.dropout = as_int("attention", attention, 1), checked_dropout(dropout)
        self.attention_weight = drawn_like(self.bias, (width, dim), dim)
        self.attention_bias = drawn_like(self.bias, (width,), dim)
        self.projection = drawn_like(self.bias, (width,), width)
        # Even attention gives each of P pairs 1 / P, so starting at P makes the untrained model an FM.
        self.output = nn.Parameter(self.bias.new_full((dim,), math.comb(self.embedding.num_fields, 2)))

    def forward(self, ids: Tensor, values: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        x, dropout = self.embedding(ids, values, offsets), self.dropout if self.training else 0.0
        pooled = afm(x, self.attention_weight, self.attention_bias, self.projection, dropout=dropout)
        return (pooled * self.output).sum(1) + first_order_term(x, self.linear) + self.bias
