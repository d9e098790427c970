"""Describing an op's input to its kernel: a lookup, or a dense tensor as the simplest case of one.

A field's row is `partners` vectors of `dim` numbers. The partner is FFM's second field index, and a
convolution's row within an input channel; elsewhere there is one.
"""

import functools
import math
import struct
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastfm.kernels.cpu.compiling import inlined
from fastfm.kernels.cpu.launch import Packed, pack
from fastfm.kernels.cpu.vectors import LANES
from fastfm.kernels.cpu.workspace import Integers, Reals, round_up
from fastfm.lookups.layout import NO_PADDING, NO_ROW, Field, Layout
from fastfm.lookups.lookup import Lookup

REAL, BFLOAT16, FLOAT16, FLOAT32, FLOAT64 = range(5)  # how rows are stored: as the sums are, or otherwise


class Fields(NamedTuple):
    """`layout.Field` by field, then where rows lie, in bytes. `by_partner`, those four go by partner."""

    table: Integers
    offset: Integers
    size: Integers
    padding: Integers
    frozen: Integers
    start: Integers
    width: Integers
    mean: Integers
    address: Integers  # of row 0, from the first table's
    row_stride: Integers
    partner_stride: Integers
    d_stride: Integers


class Shape(NamedTuple):
    """All of a source that stays the same from batch to batch."""

    about: Integers  # the `Fields`, each as long as whole vectors. Past the last field, id 0 is padding.
    fields: int
    columns: int
    partners: int
    dim: int
    storage: int
    row_bytes: int  # as stored; 0 if a row's numbers do not lie together
    reach: int  # see `reach_of`
    is_lookup: int  # or else a tensor, whose rows are its samples
    by_partner: int
    has_bags: int


class Source(NamedTuple):
    data: int  # the address of the tensor, or of the first table
    ids: Integers
    values: Reals
    offsets: Integers  # of jagged bags
    batch: int
    entries: int  # in `ids`
    shape: Shape


_SOURCE = struct.Struct(f"6q{8 * len(Shape.__annotations__)}s")
NO_SOURCE = Packed(bytes(_SOURCE.size), None)


@inlined
def fields_of(x: Source) -> Fields:
    at, n = x.shape.about, round_up(x.shape.fields, LANES)
    # fmt: off
    return Fields(at, at + n, at + 2 * n, at + 3 * n, at + 4 * n, at + 5 * n, at + 6 * n, at + 7 * n,
                  at + 8 * n, at + 9 * n, at + 10 * n, at + 11 * n)
    # fmt: on


def reach_of(row_bytes: int, *strides: int) -> int:
    """Bytes from the start of a row to within the last cache line that it may touch."""
    return max(row_bytes - math.gcd(64, *(strides or (row_bytes,))), 0)


def source_of(x: Tensor | Lookup | None, real: torch.dtype) -> Packed:
    """A dense `x` is `[B, F, D]` or `[B, F, partners, D]`."""
    if x is None:
        return NO_SOURCE
    if isinstance(x, Tensor):
        size = x.shape
        shape = _tensor_shape(size[1:], x.stride(), x.dtype, real)
        return Packed(_SOURCE.pack(x.data_ptr(), 0, 0, 0, size[0], 0, shape.struct), (x, shape))
    ids, values, offsets, tables = x.ids, x.values, x.offsets, x.tables
    if ids.dtype is not torch.int64 or not ids.is_contiguous():
        ids = ids.long().contiguous()
    if values is not None:
        values = values.to(real).contiguous()
    if offsets is not None:
        offsets = offsets.long().contiguous()
    data = tables[0].data_ptr()
    if len(tables) == 1:
        places: tuple = ((0, tables[0].stride()),)
    else:
        places = tuple([(table.data_ptr() - data, table.stride()) for table in tables])
    shape = _lookup_shape(x.layout, places, tables[0].dtype, real)
    addresses = (
        data,
        ids.data_ptr(),
        0 if values is None else values.data_ptr(),
        0 if offsets is None else offsets.data_ptr(),
    )
    return Packed(
        _SOURCE.pack(*addresses, x.shape[0], ids.numel(), shape.struct), (ids, values, offsets, shape), x
    )


@functools.lru_cache(maxsize=1024)
def _tensor_shape(size: tuple, strides: tuple, dtype: torch.dtype, real: torch.dtype) -> Packed:
    sample_stride, field_stride, *row_strides = strides
    fields = [Field(f, 0, 0, NO_PADDING, NO_ROW, f, 1, False) for f in range(size[0])]
    places = [(f * field_stride * dtype.itemsize, (sample_stride, *row_strides)) for f in range(size[0])]
    return _shape(fields, places, size[1:], None, dtype, real)


@functools.lru_cache(maxsize=1024)
def _lookup_shape(layout: Layout, places: tuple, dtype: torch.dtype, real: torch.dtype) -> Packed:
    return _shape(layout.fields, places, layout.shape[1:], layout, dtype, real)


def _shape(
    fields: Any, places: Any, row: tuple, layout: Layout | None, dtype: torch.dtype, real: torch.dtype
) -> Packed:
    """`places` has each table's address and strides."""
    partners, dim = (1, *row)[-2:]
    by_partner = layout is not None and layout.options.by_partner
    about, together = [], not by_partner
    for f, field in enumerate(fields):
        address, (row_stride, *inner) = places[f if by_partner else field.table]
        partner_stride, d_stride = (0, 0, *inner)[-2:]
        d_stride = d_stride if dim > 1 else 1
        together &= d_stride == 1 and (partners == 1 or partner_stride == dim)
        about.append(
            (*field, address, *(each * dtype.itemsize for each in (row_stride, partner_stride, d_stride)))
        )
    numbers = np.zeros((len(Fields.__annotations__), -(-len(fields) // LANES) * LANES), np.int64)
    numbers[:, : len(fields)] = np.array(about, np.int64).reshape(len(fields), len(numbers)).T
    row_bytes = together * partners * dim * dtype.itemsize
    shape = Shape(
        about=numbers.ctypes.data,
        fields=len(fields),
        columns=sum(field.width for field in fields),
        partners=partners,
        dim=dim,
        storage={
            torch.bfloat16: BFLOAT16,
            torch.float16: FLOAT16,
            torch.float32: FLOAT32,
            torch.float64: FLOAT64,
            real: REAL,
        }[dtype],
        row_bytes=row_bytes,
        reach=reach_of(row_bytes, *numbers[-3].tolist()),
        is_lookup=layout is not None,
        by_partner=by_partner,
        has_bags=layout is not None and layout.has_bags,
    )
    return pack(shape, numbers)
