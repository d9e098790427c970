"""The static half of a lookup: where each field finds its ids and its rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

NO_PADDING = -(2**63)
NO_ROW = -1


class Field(NamedTuple):
    table: int  # index among the lookup's tables
    offset: int  # the table row of id 0
    size: int  # ids run from 0 to size - 1
    padding: int  # the id that means "absent", or NO_PADDING
    frozen: int  # the table row that gets no gradient, or NO_ROW
    start: int  # first column of `ids`
    width: int  # columns in the bag
    mean: bool


class Options(NamedTuple):
    """`lookup`'s keyword arguments, hashable."""

    field_sizes: tuple[int, ...] | None
    padding_idx: int | tuple[int | None, ...] | None
    bag_sizes: tuple[int, ...] | None
    pool: str | tuple[str, ...]
    sparse: bool | None
    by_partner: bool


@dataclass(frozen=True, eq=False)
class Layout:
    """Built once per distinct lookup, and cheap to hash, for the caches on the per-call path."""

    recipe: tuple  # the plain values that `planning.plan_layout` rebuilds this from
    options: Options
    fields: tuple[Field, ...]
    columns: int  # of `ids`
    shape: tuple[int, ...]  # of one sample's embeddings: [F, D], or [F, F, D]
    table_shapes: tuple[tuple[int, ...], ...]
    table_rows: tuple[int, ...]
    sparse: tuple[bool, ...]  # per table
    has_sparse: bool
    has_padding: bool
    has_frozen: bool
    has_bags: bool
    is_jagged: bool  # then each field counts as one column

    @cached_property
    def _hash(self) -> int:
        return hash(self.recipe)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        # By value, because torch.compile builds a new layout each time that one leaves a graph.
        return isinstance(other, Layout) and self.recipe == other.recipe
