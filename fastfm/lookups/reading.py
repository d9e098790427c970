"""Reading a lookup's rows in plain, differentiable PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfm.common.checks import describe, sum_dtype
from fastfm.common.torch_internals import is_transforming, sparse_parts
from fastfm.lookups.ids import Entries, first_duplicates, pool, resolve, spread
from fastfm.lookups.layout import NO_ROW, Field
from fastfm.lookups.lookup import Lookup, ModuleLookup


def read(x: Lookup) -> Tensor:
    """`[B, F, ...]`: the embeddings of checked ids, in float32 or wider."""
    entries = resolve(x)
    rows = stored_rows(x, entries)
    if entries.weight is not None:
        rows = rows * spread(entries.weight, rows)
    return pool(x.layout, rows) if x.layout.has_bags else rows


def stored_rows(x: Lookup, entries: Entries) -> Tensor:
    """`[B, C, ...]`: each id's row as its table holds it, and zeros for padding."""
    layout, rows, present = x.layout, entries.rows, entries.present
    if len(x.tables) == 1 or layout.options.by_partner:
        frozen = layout.fields[0].frozen if layout.fields else NO_ROW
        parts = [_present_rows(x, slot, frozen, rows, present) for slot in range(len(x.tables))]
        stored = torch.stack(parts, 2) if layout.options.by_partner else parts[0]
    else:
        readers: dict[int, list[Field]] = {}  # a table that several fields share is still read once
        for field in layout.fields:
            readers.setdefault(field.table, []).append(field)
        bags = {}
        for slot, fields in readers.items():
            kept = None if present is None else _columns(present, fields)
            found = _present_rows(x, slot, fields[0].frozen, _columns(rows, fields), kept)
            split = found.split([field.width for field in fields], 1) if len(fields) > 1 else [found]
            bags.update(zip([field.start for field in fields], split, strict=True))
        stored = torch.cat([bags[field.start] for field in layout.fields], 1)
    return stored if present is None else torch.where(spread(present, stored), stored, 0)


def _columns(per_column: Tensor, fields: list[Field]) -> Tensor:
    parts = [per_column[:, field.start : field.start + field.width] for field in fields]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _present_rows(x: Lookup, slot: int, frozen: int, rows: Tensor, present: Tensor | None) -> Tensor:
    """Optimizers move every row that a sparse gradient names, so there padding must name none."""
    trains = x.tables[slot].requires_grad and torch.is_grad_enabled()
    sparse = trains and x.layout.sparse[slot] and not (torch.compiler.is_compiling() or is_transforming())
    if not sparse or present is None:
        return _table_rows(x, slot, frozen, rows, sparse)
    found = _table_rows(x, slot, frozen, rows[present], sparse)
    return found.new_zeros(*rows.shape, *found.shape[1:]).index_put((present,), found)


def _table_rows(x: Lookup, slot: int, frozen: int, rows: Tensor, sparse: bool) -> Tensor:
    table, dtype = x.tables[slot], sum_dtype(x.dtype)
    shape = (*rows.shape, *(table.shape[1:] or (1,)))
    if isinstance(x, ModuleLookup) and slot in x.modules:
        found = x.modules[slot](rows)
        if not isinstance(found, Tensor) or found.shape != shape:
            raise ValueError(f"a table must return shape {list(shape)} for its ids, got {describe(found)}")
        return found.to(dtype)
    matrix = _SparseMatrix.apply(table) if sparse else _as_matrix(table)
    found = F.embedding(rows, matrix, None if frozen == NO_ROW else frozen, sparse=sparse).to(dtype)
    if frozen != NO_ROW and is_transforming():  # in forward mode, `F.embedding` forgets its padding_idx
        found = torch.where(spread(rows == frozen, found), found.detach(), found)
    if table.dtype != dtype and found.requires_grad and not torch.compiler.is_exporting():
        # Duplicates read the first one's wide copy, so that a hot row's gradient adds up there.
        found = found.flatten(0, -2).index_select(0, first_duplicates(rows.flatten()))
    return found.view(shape)


def _as_matrix(table: Tensor) -> Tensor:
    return table[:, None] if table.ndim == 1 else table.flatten(1)


class _SparseMatrix(torch.autograd.Function):
    """`_as_matrix`, whose views would refuse a sparse gradient.

    The gradient is also copied: `F.embedding`'s shares the memory of the ids and of the incoming gradient.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor) -> Tensor:
        ctx.shape = table.shape
        return _as_matrix(table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        if torch.is_grad_enabled():  # only a coalesced tensor's values are differentiable
            grad = grad.coalesce()
            indices, values = grad.indices(), grad.values()
        else:
            indices, values = (each.clone() for each in sparse_parts(grad))
        values = values.reshape(len(values), *ctx.shape[1:])
        return torch.sparse_coo_tensor(indices, values, ctx.shape, check_invariants=False)
