"""Reading FFM's table per partner, where an id's vectors lie in F tables, and each is a cache miss."""

import torch

from fastfm.kernels.cpu.numbering import number_rows_
from fastfm.lookups.arguments import lookup
from fastfm.lookups.ids import check_ids, locate
from fastfm.lookups.layout import NO_ROW
from fastfm.lookups.lookup import Embeddings, Lookup

_ROWS = 2**12  # a copy is a multiple of this long, so that few layouts are planned
_LEAST_REPEATS = 3


def side_by_side(x: Embeddings) -> Embeddings:
    """`x` over one table that holds each distinct row once, if they repeat enough to pay for that copy."""
    if not (isinstance(x, Lookup) and x.layout.options.by_partner and x.ids.numel() >= _ROWS):
        return x
    entries, options = locate(check_ids(x)), x.layout.options
    numbers = entries.rows.clone(memory_format=torch.contiguous_format)
    if entries.present is not None:
        numbers.masked_fill_(~entries.present, NO_ROW)
    distinct = number_rows_(numbers, x.layout.table_rows[0])
    if len(distinct) * _LEAST_REPEATS > numbers.numel():
        return x
    table = x.tables[0].new_empty(len(distinct) // _ROWS * _ROWS + _ROWS, *x.shape[2:])
    parts = [each.detach().index_select(0, distinct).view(len(distinct), x.shape[3]) for each in x.tables]
    torch.stack(parts, 1, out=table[: len(distinct)])
    return lookup(
        numbers, table, values=x.values, padding_idx=NO_ROW, bag_sizes=options.bag_sizes, pool=options.pool
    )
