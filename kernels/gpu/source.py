"""Describing an op's input to its kernel: a lookup, or a dense tensor as the simplest case of one.

Kernels address both by (sample, field, partner, d). The partner is FFM's second field index and a
convolution's input channel, and 0 elsewhere.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import triton.language as tl
from torch import Tensor

from fastfm.common.device_cache import IndexTables
from fastfm.kernels.gpu.launch import static
from fastfm.lookups.layout import Layout
from fastfm.lookups.lookup import Lookup

# The rows of `Source.fields`, an int64 [11, F]. With `by_partner`, the last four go by partner.
SIZE, OFFSET, PADDING, FROZEN, START, WIDTH, MEAN, ADDRESS, ROW_STRIDE, PARTNER_STRIDE, D_STRIDE = (
    tl.constexpr(row) for row in range(11)
)

_Input = TypeVar("_Input", Tensor, Lookup, Tensor | Lookup)


@dataclass(frozen=True, eq=False)
class Spec:
    """What a kernel knows of a source at compile time. Interned, so it is compared by identity."""

    fields: int
    partners: int
    dim: int
    double: bool
    # In elements; None where tables differ in them.
    row_stride: int | None  # between a table's rows, or a dense tensor's samples
    partner_stride: int | None
    d_stride: int | None
    field_stride: int = 0  # of a dense tensor
    columns: int = 0  # of `ids`
    rows: int | None = None  # that the ids can reach in a table; None where tables differ in that
    has_sizes: bool = False  # whether some field's ids end before `rows`
    has_offsets: bool = False
    has_padding: bool = False
    has_frozen: bool = False
    has_bags: bool = False
    has_means: bool = False
    by_partner: bool = False
    alignment: int = 0  # of the tables at ADDRESS, in bytes; 0 for one table


@functools.cache
def _interned(*facts: Any, **more: Any) -> tuple[Spec, Any]:
    spec = Spec(*facts, **more)
    return spec, static(spec)


class Source(NamedTuple):
    data: Any  # the dense tensor, or the first table
    ids: Tensor | None
    scales: Tensor | None  # the lookup's values; Triton's tuples keep that name for themselves
    fields: Tensor | None
    spec: Any


# Kernels test `x.data is None`: Triton cannot compare a tuple itself with None.
NO_SOURCE = Source(None, None, None, None, static(None))


def batch_major(tensor: _Input) -> _Input:
    """Strides are compile-time constants, so copy a tensor whose strides would depend on the batch size."""
    if isinstance(tensor, Lookup) or tensor.is_contiguous():
        return tensor
    outer, *inner = tensor.stride()
    return tensor if outer == 0 or outer >= max(inner, default=0) else tensor.contiguous()


def source_of(x: Tensor | Lookup, partners: int | None = None) -> tuple[Source, Spec]:
    """A dense `x` is `[B, F, D]` or `[B, F, partners, D]`. `partners` splits flat rows."""
    if isinstance(x, Tensor):
        x = x.unflatten(2, (partners, -1)) if partners and x.ndim == 3 else x
        spec, marked = _dense_spec(x.shape[1:], x.stride(), x.dtype)
        return Source(x, None, None, None, marked), spec
    table = x.tables[0]
    if len(x.tables) == 1:
        places: tuple = ((0,), (table.stride(),))
    else:
        places = tuple(map(Tensor.data_ptr, x.tables)), tuple(map(Tensor.stride, x.tables))
    fields, spec, marked = _lookup_spec(x.layout, places, partners, table.dtype, table.device)
    values = None if x.values is None else x.values.contiguous()
    return Source(table, x.ids.contiguous(), values, fields.tensors()[0], marked), spec


def image_source(x: Tensor | Lookup) -> tuple[Source, Spec]:
    """Of a convolution's input: the rows are the fields, and the channels their partners."""
    x = batch_major(x)
    return source_of(x.transpose(1, 2) if isinstance(x, Tensor) and x.ndim == 4 else x)


def optional_source(x: Tensor | Lookup | None) -> Source:
    return NO_SOURCE if x is None else source_of(x)[0]


@functools.lru_cache(maxsize=1024)
def _dense_spec(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> tuple[Spec, Any]:
    partners, partner_stride = (shape[1], strides[2]) if len(shape) == 3 else (1, 0)
    double = dtype == torch.float64
    return _interned(
        shape[0], partners, shape[-1], double, strides[0], partner_stride, strides[-1], strides[1]
    )


@functools.lru_cache(maxsize=1024)
def _lookup_spec(
    layout: Layout, places: tuple, partners: int | None, dtype: torch.dtype, device: torch.device
) -> tuple[IndexTables, Spec, Any]:
    count, *row = layout.shape
    partners, dim = row if len(row) == 2 else (partners or 1, row[0] // (partners or 1))
    addresses = places[0]
    strides = [_three_strides(each, dim, layout.options.by_partner) for each in places[1]]
    alignment = 16 if all(address % 16 == 0 for address in addresses) else dtype.itemsize
    numbers = []
    for f, field in enumerate(layout.fields):
        table = f if layout.options.by_partner else field.table
        numbers.append((
            field.size, field.offset, field.padding, field.frozen, field.start, field.width, int(field.mean),
            addresses[table], *strides[table],
        ))  # fmt: skip
    reach = {max((field.offset + field.size for field in layout.fields), default=0)}
    reach = reach if len(addresses) == 1 or layout.options.by_partner else set(layout.table_rows)
    row_stride, partner_stride, d_stride = (
        each[0] if len(set(each)) == 1 else None for each in zip(*strides, strict=True)
    )
    spec, marked = _interned(
        count,
        partners,
        dim,
        dtype == torch.float64,
        row_stride,
        partner_stride if partners > 1 else 0,
        d_stride if dim > 1 else 0,
        columns=sum(field.width for field in layout.fields),
        rows=min(reach) if len(reach) == 1 else None,
        has_sizes=any(reach != {field.size} for field in layout.fields),
        has_offsets=any(field.offset for field in layout.fields),
        has_padding=layout.has_padding,
        has_frozen=layout.has_frozen,
        has_bags=layout.has_bags,
        has_means=any(field.mean and (field.width > 1 or layout.is_jagged) for field in layout.fields),
        by_partner=layout.options.by_partner,
        alignment=alignment if len(addresses) > 1 else 0,
    )
    by_row = [number for each in zip(*numbers, strict=True) for number in each]
    return IndexTables([by_row], device), spec, marked


def _three_strides(strides: tuple[int, ...], dim: int, by_partner: bool) -> tuple[int, ...]:
    """A table's strides by row, partner and d."""
    if len(strides) == 3:
        return strides
    d_stride = strides[1] if len(strides) == 2 else 0
    return strides[0], 0 if by_partner else dim * d_stride, d_stride
