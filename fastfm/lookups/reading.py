"""Reading a lookup's rows in plain, differentiable PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfm.common.checks import describe, sum_dtype
from fastfm.common.torch_internals import is_exporting, is_tracing_with_modes, is_transforming, sparse_parts
from fastfm.lookups.ids import Entries, field_ranges, first_duplicates, pool, resolve, spread
from fastfm.lookups.layout import NO_ROW, Layout
from fastfm.lookups.lookup import Lookup, ModuleLookup


def read(x: Lookup) -> Tensor:
    """`[B, F, ...]`: the embeddings of checked ids, in float32 or wider."""
    entries = resolve(x)
    rows = stored_rows(x, entries)
    if entries.weight is not None:
        rows = rows * spread(entries.weight, rows)
    return pool(x, entries.bags, rows) if x.layout.has_bags else rows


def stored_rows(x: Lookup, entries: Entries) -> Tensor:
    """Shaped like the ids, then like a row: each id's row as its table holds it, and zeros for padding."""
    layout, rows, present = x.layout, entries.rows, entries.present
    if len(x.tables) == 1 or layout.options.by_partner:
        frozen = layout.fields[0].frozen if layout.fields else NO_ROW
        parts = [_present_rows(x, slot, frozen, rows, present) for slot in range(len(x.tables))]
        stored = torch.stack(parts, rows.ndim) if layout.options.by_partner else parts[0]
    elif x.offsets is not None and _cannot_read(x.offsets):
        stored = _rows_from_every_table(x, entries)
    else:
        stored = _rows_by_field(x, entries)
    return stored if present is None else torch.where(spread(present, stored), stored, 0)


def _cannot_read(tensor: Tensor) -> bool:
    return torch.compiler.is_compiling() or is_transforming() or is_tracing_with_modes() or tensor.is_meta


def _rows_by_field(x: Lookup, entries: Entries) -> Tensor:
    """A table that several fields share is still read once."""
    axis, ranges = x.ids.ndim - 1, field_ranges(x)
    by_field: dict[int, Tensor] = {}
    for slot, fields in fields_by_table(x.layout).items():
        own = [ranges[f] for f in fields]
        present = None if entries.present is None else joined(entries.present, own, axis)
        found = _present_rows(
            x, slot, x.layout.fields[fields[0]].frozen, joined(entries.rows, own, axis), present
        )
        parts = found.split([stop - start for start, stop in own], axis) if len(own) > 1 else [found]
        by_field.update(zip(fields, parts, strict=True))
    return torch.cat([by_field[f] for f in range(len(ranges))], axis)


def _rows_from_every_table(x: Lookup, entries: Entries) -> Tensor:
    """A graph cannot know where a jagged field ends, so each table is read for all the ids."""
    stored: Any = 0
    for slot, fields in fields_by_table(x.layout).items():
        own = entries.columns.table == slot
        found = _table_rows(x, slot, x.layout.fields[fields[0]].frozen, entries.rows.where(own, 0), False)
        stored = torch.where(spread(own, found), found, stored)
    return stored


def fields_by_table(layout: Layout) -> dict[int, list[int]]:
    fields: dict[int, list[int]] = {}
    for f, field in enumerate(layout.fields):
        fields.setdefault(field.table, []).append(f)
    return fields


def joined(tensor: Tensor, ranges: list[tuple[int, int]], axis: int) -> Tensor:
    parts = [tensor.narrow(axis, start, stop - start) for start, stop in ranges]
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def minds_padding(x: Lookup, slot: int) -> bool:
    """Whether a table that is called would act on the row that stands in for padding."""
    module = x.modules.get(slot) if isinstance(x, ModuleLookup) and x.layout.has_padding else None
    if module is None or is_exporting() or is_transforming():
        return False
    return module.sparse or module.scale_grad_by_freq or module.max_norm is not None


def _present_rows(x: Lookup, slot: int, frozen: int, rows: Tensor, present: Tensor | None) -> Tensor:
    """Optimizers move every row that a sparse gradient names, so there padding must name none."""
    trains = x.tables[slot].requires_grad and torch.is_grad_enabled()
    sparse = trains and x.layout.sparse[slot] and not (torch.compiler.is_compiling() or is_transforming())
    if present is None or not (sparse or minds_padding(x, slot)):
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
        return torch.sparse_coo_tensor(indices, values, ctx.shape, device=grad.device, check_invariants=False)
