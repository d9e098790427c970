"""Modules that own embedding tables."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fastfm.common.checks import as_int
from fastfm.lookups.arguments import lookup
from fastfm.lookups.lookup import Lookup
from fastfm.nn.scripting import Unscriptable
from fastfm.ops.fm import fm


class FieldEmbedding(Unscriptable):
    """One embedding table for all fields. It maps `[B, F]` ids to a lookup of shape `[B, F, dim]`.

    Pass the lookup to an op, or call its `dense()` for a tensor. `forward` also takes `values` and, for
    jagged bags, `offsets`, as `fastfm.lookup` does.

    Args:
        field_sizes: how many ids each field has; they count from 0 in each. Or leave it out and give
            `num_embeddings` and `num_fields`, for rows that all fields share, as hashed ids need.
        dim: the width of a row.
        padding_idx, bag_sizes, pool, sparse: as in `fastfm.lookup`.
        std: the standard deviation of the normal distribution that rows start from.

    Example:
        >>> embedding = fastfm.nn.FieldEmbedding([100, 20, 5], dim=8)
        >>> embedding.weight.shape
        torch.Size([125, 8])
        >>> x = embedding(torch.tensor([[99, 3, 0], [12, 19, 4]]))
        >>> x.dense().shape, fastfm.fm(x).shape
        (torch.Size([2, 3, 8]), torch.Size([2]))
    """

    def __init__(
        self,
        field_sizes: Iterable[int] | None = None,
        dim: int = 16,
        *,
        num_embeddings: int | None = None,
        num_fields: int | None = None,
        padding_idx: int | Iterable[int | None] | None = None,
        bag_sizes: Iterable[int] | None = None,
        pool: str | Iterable[str] = "sum",
        sparse: bool = False,
        std: float = 0.01,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        shared = (num_embeddings, num_fields)
        if field_sizes is not None and shared == (None, None):
            field_sizes = tuple(as_int("each of field_sizes", size, 1) for size in field_sizes)
            num_embeddings, num_fields = sum(field_sizes), len(field_sizes)
        elif field_sizes is not None or None in shared:
            raise ValueError(
                "give either field_sizes, or num_embeddings and num_fields; "
                f"got {field_sizes}, {num_embeddings} and {num_fields}"
            )
        self.num_fields, self.dim, self.std = as_int("num_fields", num_fields, 1), as_int("dim", dim, 1), std
        rows = torch.empty(as_int("num_embeddings", num_embeddings, 1), self.dim, device=device, dtype=dtype)
        self.embedding = nn.Embedding.from_pretrained(rows, freeze=False, sparse=sparse)
        self.reset_parameters()

        # A lookup of no samples checks the options now, and returns them as plain tuples.
        bags = None if bag_sizes is None else tuple(bag_sizes)
        if bags is not None and len(bags) != self.num_fields:
            raise ValueError(
                f"bag_sizes must have an entry for each of {self.num_fields} fields, got {len(bags)}"
            )
        self.num_columns = self.num_fields if bags is None else int(sum(bags))
        no_ids = torch.empty(0, self.num_columns, dtype=torch.int64)
        trial = lookup(
            no_ids, rows, field_sizes=field_sizes, padding_idx=padding_idx, bag_sizes=bags, pool=pool
        )
        self.field_sizes, self.padding_idx, self.bag_sizes, self.pool = trial.layout.options[:4]

    @property
    def weight(self) -> Tensor:
        return self.embedding.weight

    def reset_parameters(self) -> None:
        nn.init.normal_(self.embedding.weight, std=self.std)

    def forward(self, ids: Tensor, values: Tensor | None = None, offsets: Tensor | None = None) -> Lookup:
        if isinstance(ids, Tensor) and ids.ndim == 2 and ids.shape[1] != self.num_columns:
            raise ValueError(f"ids must be [B, {self.num_columns}], got shape {list(ids.shape)}")
        return lookup(
            ids,
            self.embedding,
            field_sizes=self.field_sizes,
            values=values,
            padding_idx=self.padding_idx,
            bag_sizes=self.bag_sizes,
            pool=self.pool,
            offsets=offsets,
            num_fields=None if offsets is None else self.num_fields,
        )


class FactorizationMachine(Unscriptable):
    """`[B, F]` ids to `[B]` logits: a bias, a weight for each id, and the dot products of all pairs.

    `field_sizes`, `dim`, other keywords and the arguments of `forward` are those of `FieldEmbedding`.
    `bias=False` leaves out the bias.

    Example:
        >>> model = fastfm.nn.FactorizationMachine([100, 20, 5], dim=8)
        >>> _ = torch.nn.init.ones_(model.embedding.weight)  # the bias and the ids' weights start at 0
        >>> model(torch.tensor([[99, 3, 0], [12, 19, 4]])).tolist()  # three pairs, each with a product of 8
        [24.0, 24.0]
    """

    def __init__(
        self, field_sizes: Iterable[int] | None = None, dim: int = 16, bias: bool = True, **options: Any
    ) -> None:
        super().__init__()
        self.embedding = FieldEmbedding(field_sizes, dim, **options)
        table = self.embedding.embedding
        self.linear = nn.Embedding.from_pretrained(
            table.weight.new_zeros(table.num_embeddings, 1), freeze=False, sparse=table.sparse
        )
        self.bias = nn.Parameter(table.weight.new_zeros(1)) if bias else None

    def forward(self, ids: Tensor, values: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        logits = fm(self.embedding(ids, values, offsets), self.linear)
        return logits if self.bias is None else logits + self.bias
