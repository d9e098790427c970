"""What several libraries' gathers have in common."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastfm.common.torch_internals import is_intercepted, weight_of
from fastfm.lookups.arguments import Table, lookup
from fastfm.lookups.lookup import Lookup

TABLE_CLASSES = (nn.Embedding, nn.EmbeddingBag)


class Bag(NamedTuple):
    width: int = 1
    padding: int | None = None
    pool: str = "sum"


def table_obstacle(table: Any, cls: type[nn.Embedding | nn.EmbeddingBag] = nn.Embedding) -> str | None:
    """Why reading the weight is not the same as calling `table`."""
    if type(table) is not cls:
        return f"is a {type(table).__name__}"
    if is_intercepted(table):
        return "has a hook"
    if table.max_norm is not None or table.scale_grad_by_freq:
        return "has max_norm or scale_grad_by_freq"
    return None


def tables_obstacle(tables: Iterable[tuple[str, Any]], cls: Any = nn.Embedding) -> str | None:
    """Why some named tables cannot be read by one lookup."""
    first = None
    for name, table in tables:
        reason = table_obstacle(table, cls)
        if reason is not None:
            return f"table {name} {reason}"
        row = row_type(table)
        if first is not None and row != first:
            return "its tables differ in width, dtype or device"
        first = row
    return "it has no tables" if first is None else None


def row_type(table: Any) -> tuple:
    weight = weight_of(table) if isinstance(table, nn.Module) else table
    return weight.shape[-1], weight.dtype, weight.device


def check_float_ids(dtype: torch.dtype, rows: int) -> None:
    """Refuse ids in a float dtype that cannot tell all of a field's `rows` apart."""
    if dtype.is_floating_point:
        largest = int(2 / torch.finfo(dtype).eps)
        if rows - 1 > largest:
            raise ValueError(
                f"ids arrive as {dtype}, which rounds whole numbers above {largest:,}, and a table has "
                f"{rows:,} rows, so different ids would read one row: pass the ids as float64 or integers, "
                "or hash them into fewer rows. DeepCTR-Torch's fit and predict always convert to float32"
            )


def gather_fields(
    ids: Sequence[Tensor],
    tables: Sequence[Table],
    bags: Mapping[int, Bag],
    values: Mapping[int, Tensor],
) -> Lookup:
    """One lookup over a table per field.

    Args:
        ids: `[B]` or `[B, n]` pieces of any dtype, to be laid side by side and truncated to integers.
        bags: by field, for the multi-valued ones.
        values: by piece, for those that have any.
    """
    if len({piece.dtype for piece in ids}) > 1:  # promotion to float would lose the digits of large ids
        ids = [piece.long() for piece in ids]
    options: dict[str, Any] = {}
    if bags:
        per_field = [bags.get(field, Bag()) for field in range(len(tables))]
        options["bag_sizes"], options["padding_idx"], options["pool"] = zip(*per_field, strict=True)
    if values:
        one = next(iter(values.values())).new_ones(())
        options["values"] = torch.column_stack(
            [values.get(at, one).expand(piece.shape) for at, piece in enumerate(ids)]
        )
    joined = ids[0] if len(ids) == 1 and ids[0].ndim == 2 else torch.column_stack(list(ids))
    return lookup(joined.long(), tables, **options)
