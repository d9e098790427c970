"""Encoded rows as a model takes them: an id a field, or jagged bags."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Inputs:
    ids: Tensor  # int32 table rows: [N, F], or [n] in bags
    values: Tensor | None = None  # [n] float32
    offsets: Tensor | None = None  # [F * N + 1], field by field
    fields: int = 0  # F, of bags

    @classmethod
    def of_bags(cls, ids: Tensor, values: Tensor, lengths: Tensor) -> "Inputs":
        """`lengths` is `[F, N]`."""
        offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
        return cls(ids, values, offsets, len(lengths))

    def __len__(self) -> int:
        return len(self.ids) if self.offsets is None else (len(self.offsets) - 1) // self.fields

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        """Of the model's `forward`."""
        if self.values is None or self.offsets is None:
            return (self.ids,)
        return self.ids, self.values, self.offsets

    def field_starts(self) -> list[int]:
        """Where each field's bags begin among the ids."""
        return self.arguments[2][: -1 : len(self)].tolist()

    def take(self, rows: Tensor) -> "Inputs":
        if self.offsets is None:
            return Inputs(self.ids.index_select(0, rows))
        return Inputs.of_bags(*self._bags(torch.arange(self.fields, device=rows.device), rows))

    def split(self, size: int) -> list["Inputs"]:
        if len(self) <= size:
            return [self]
        if self.offsets is None:
            return [Inputs(piece) for piece in self.ids.split(size)]
        return [self.take(rows) for rows in torch.arange(len(self), device=self.ids.device).split(size)]

    def beside(self, other: "Inputs", order: list[int]) -> "Inputs":
        """The fields of both, row by row. Field f of the result is number `order[f]` among them."""
        if self.offsets is None and other.offsets is None:
            return Inputs(torch.cat([self.ids, other.ids], 1)[:, order])
        ids, values, lengths = map(torch.cat, zip(self._entries(), other._entries(), strict=True))
        fields, rows = torch.tensor(order, device=ids.device), torch.arange(len(self), device=ids.device)
        return Inputs.of_bags(*Inputs.of_bags(ids, values, lengths)._bags(fields, rows))

    def _entries(self) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of `of_bags`."""
        if self.values is None or self.offsets is None:
            ids = self.ids.T.flatten()
            return ids, torch.ones_like(ids).float(), torch.ones_like(self.ids.T).long()
        return self.ids, self.values, self.offsets.diff().view(self.fields, len(self))

    def _bags(self, fields: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`_entries` of only these fields and rows, in time that follows their ids."""
        ids, values, offsets = self.arguments
        bags = (fields[:, None] * len(self) + rows).flatten()
        ends = offsets[bags + 1]
        lengths = ends - offsets[bags]
        places = (ends - lengths.cumsum(0)).repeat_interleave(lengths)
        places += torch.arange(len(places), device=places.device)
        return ids[places], values[places], lengths.view(len(fields), len(rows))


Encoded: TypeAlias = np.ndarray | Inputs  # on the host; the array is [N, F]


def upload(encoded: Encoded, device: torch.device) -> Inputs:
    if isinstance(encoded, np.ndarray):
        return Inputs(torch.from_numpy(encoded).to(device).contiguous())
    ids, values, offsets = (each.to(device) for each in encoded.arguments)
    return Inputs(ids, values, offsets, encoded.fields)
