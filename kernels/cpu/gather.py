"""The one way that kernels read a source: offsets, bounds, padding, values, bags, dtypes and strides.

An op gets the address of each field's row as contiguous reals. That is the table's own row wherever it can
be, and otherwise a copy in scratch memory.
"""

from typing import Any, NamedTuple

from numba import float32, int32, uint16, uint64

from fastfm.kernels.cpu.compiling import inlined, outlined
from fastfm.kernels.cpu.launch import Integers, Reals, Thread, new_integers, new_reals, round_up
from fastfm.kernels.cpu.source import BFLOAT16, FLOAT16, REAL, Field, Source
from fastfm.kernels.cpu.vectors import (
    LANES,
    address_of,
    bitcast,
    bytes_in,
    convert,
    fma,
    load,
    pointer_to,
    prefetch,
    splat,
    store,
    where,
)
from fastfm.lookups.layout import NO_PADDING, NO_ROW

_BYTES_AHEAD = 4096  # of rows that are on their way from memory


class Reader(NamedTuple):
    x: Source
    in_place: bool  # whether rows are read where they lie
    width: int  # of a row
    pitch: int  # of the copies
    ahead: int  # samples
    rows: Integers  # addresses; those past the last field, up to a whole vector of them, name zeros
    zero: Any  # a real
    zeros: Reals
    copies: Reals
    spare: Reals  # room for one vector


@outlined
def open_reader(thread: Thread, x: Source) -> Reader:
    shape = x.shape
    in_place = shape.storage == REAL and shape.row_bytes > 0 and not (shape.has_bags or address_of(x.values))
    width = shape.partners * shape.dim
    pitch, count = round_up(width, LANES), round_up(shape.fields, LANES)
    rows = new_integers(thread, count)
    spare = new_reals(thread, LANES + pitch * (1 if in_place else 1 + shape.fields))
    for field in range(count):
        rows[field] = address_of(spare + LANES)
    ahead = _BYTES_AHEAD // max(shape.columns * max(shape.row_bytes, 64), 1) + 1
    return Reader(
        x, in_place, width, pitch, ahead, rows, thread.zero, spare + LANES, spare + LANES + pitch, spare
    )


@inlined
def bag_of(x: Source, sample: int, field: Field) -> tuple[int, int]:
    """The range of a field's entries in the flattened ids. This is where offsets are checked."""
    if address_of(x.offsets):
        bag, last = field.start * x.batch + sample, x.shape.fields * x.batch
        first, stop = x.offsets[bag], x.offsets[bag + 1]
        if not 0 <= first <= stop <= x.entries or x.offsets[0] != 0 or x.offsets[last] != x.entries:
            raise IndexError
        return first, stop
    first = sample * x.shape.columns + field.start
    return first, first + field.width


@inlined
def find_row(x: Source, entry: int, field: Field) -> int:
    """The table row of an entry, or NO_ROW for padding. This is where every id is checked."""
    given = x.ids[entry]
    if uint64(given) >= uint64(field.size):  # a negative id wraps past any size
        if given != field.padding or given == NO_PADDING:
            raise IndexError
        return NO_ROW
    return NO_ROW if given == field.padding else given + field.offset


@inlined
def share_of(x: Source, first: int, stop: int, field: Field) -> float:
    """What each entry of a bag counts for."""
    if not field.mean:
        return 1.0
    count = 0
    for entry in range(first, stop):
        count += x.ids[entry] != field.padding
    return 1 / max(count, 1)


@inlined
def prefetch_bytes(address: int, count: int) -> None:
    prefetch(address)
    line = (address | 63) + 1
    while line < address + count:
        prefetch(line)
        line += 64


@inlined
def row_address(x: Source, row: int, place: Field) -> int:
    return x.data + place.address + row * place.row_stride


@inlined
def read_row(reader: Reader, sample: int, f: int) -> Reals:
    """One field of one sample. A copy lasts until that field is read again."""
    x = reader.x
    if not reader.in_place:
        return _copy_row(reader, sample, f)
    field = x.shape.about[f]
    row = find_row(x, sample * x.shape.columns + f, field) if x.shape.is_lookup else sample
    return reader.zeros if row == NO_ROW else pointer_to(row_address(x, row, field), reader.zeros)


@inlined
def read_sample(reader: Reader, sample: int) -> None:
    """Fill `reader.rows`, and ask memory for the rows of a later sample."""
    x, shape = reader.x, reader.x.shape
    if reader.in_place and shape.is_lookup:
        later = x.ids + min(sample + reader.ahead, x.batch - 1) * shape.columns
        for f in range(shape.fields):
            field = shape.about[f]
            prefetch_bytes(row_address(x, later[f] + field.offset, field), shape.row_bytes)
            reader.rows[f] = address_of(read_row(reader, sample, f))
    else:
        _read_sample_slowly(reader, sample)


@outlined
def _read_sample_slowly(reader: Reader, sample: int) -> None:
    for f in range(reader.x.shape.fields):
        reader.rows[f] = address_of(read_row(reader, sample, f))


@inlined
def row_of(reader: Reader, f: int) -> Reals:
    """After `read_sample`."""
    return pointer_to(reader.rows[f], reader.zeros)


@inlined
def _copy_row(reader: Reader, sample: int, f: int) -> Reals:
    x, copy = reader.x, reader.copies + f * reader.pitch
    field = x.shape.about[f]
    first, stop = bag_of(x, sample, field)
    ahead = stop - first if address_of(x.offsets) else reader.ahead * x.shape.columns
    for entry in range(first + ahead, min(stop + ahead, x.entries)):
        prefetch_bytes(row_address(x, x.ids[entry] + field.offset, field), x.shape.row_bytes)
    sum_rows(reader, copy, sample, f, first, stop, share_of(x, first, stop, field), x.values)
    return copy


@inlined
def sum_rows(
    reader: Reader, copy: Reals, sample: int, f: int, first: int, stop: int, share: float, values: Reals
) -> None:
    """Into `copy`: `share` times the sum of some entries' rows, each times its value if there are any."""
    x, shape, field = reader.x, reader.x.shape, reader.x.shape.about[f]
    size = bytes_in(copy) if shape.storage == REAL else 2 if shape.storage in (BFLOAT16, FLOAT16) else 4
    partners, dim = (1, reader.width) if shape.row_bytes else (shape.partners, shape.dim)
    for partner in range(partners):
        place = shape.about[partner if shape.by_partner else f]
        for d in range(0, dim, LANES):
            total, count = splat(reader.zero), min(dim - d, LANES)
            for entry in range(first, stop):
                row = find_row(x, entry, field) if shape.is_lookup else sample
                if row != NO_ROW:
                    at = row_address(x, row, place) + partner * place.partner_stride + d * place.d_stride
                    if place.d_stride != size:
                        at = _bring_together(address_of(reader.spare), at, place.d_stride, size, count)
                    numbers = load_stored(at, count, shape.storage, copy)
                    total = fma(numbers, values[entry], total) if address_of(values) else total + numbers
            store(copy + partner * dim + d, total * share, count)


@outlined
def _bring_together(target: int, address: int, stride: int, size: int, count: int) -> int:
    halves = size // 2
    for lane in range(count):
        for half in range(halves):
            pointer_to(target, uint16)[lane * halves + half] = pointer_to(address + lane * stride, uint16)[
                half
            ]
    return target


@inlined
def load_stored(address: int, count: int, storage: int, like: Reals) -> Any:
    """A vector of reals, from contiguous numbers of any float dtype."""
    if storage == REAL:
        return load(pointer_to(address, like), count)
    if storage != BFLOAT16 and storage != FLOAT16:
        return convert(load(pointer_to(address, float32), count), like)
    bits = convert(load(pointer_to(address, uint16), count), int32)
    if storage == BFLOAT16:
        return convert(bitcast(bits << 16), like)
    # Not every CPU converts float16. Moved into float32's fields, its exponent is 112 too low.
    size = (bits & 0x7FFF) << 13
    widened = where(size < 0x0F800000, bitcast(bitcast(size) * 2.0**112), size | 0x7F800000)
    return convert(bitcast(widened | ((bits & 0x8000) << 16)), like)


@inlined
def first_order(linear: Reader, sample: int) -> Any:
    """The sum over fields of rows of one number; zero for no source."""
    read_sample(linear, sample)
    total = linear.zero
    for f in range(linear.x.shape.fields):
        total += row_of(linear, f)[0]
    return total
