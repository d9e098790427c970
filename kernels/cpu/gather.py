"""The one way that kernels read a source: offsets, bounds, padding, values, bags, dtypes and strides.

An op gets the address of each field's row as contiguous reals. That is the table's own row wherever it can
be, and otherwise a copy in scratch memory.
"""

from typing import Any, NamedTuple

from numba import float32, float64, int32, uint16

from fastfm.kernels.cpu.compiling import inlined, outlined
from fastfm.kernels.cpu.source import BFLOAT16, FLOAT32, FLOAT64, REAL, Source, fields_of
from fastfm.kernels.cpu.vectors import (
    LANES,
    address_of,
    any_lane,
    bitcast,
    bytes_in,
    convert,
    fma,
    load,
    never_inline,
    pointer_to,
    prefetch,
    splat,
    store,
    where,
)
from fastfm.kernels.cpu.workspace import Integers, Reals, Thread, new_integers, new_reals, round_up
from fastfm.lookups.layout import NO_PADDING, NO_ROW

_BYTES_AHEAD = 4096  # of rows that are on their way from memory


class Ring(NamedTuple):
    """The addresses of rows for the next few samples, which memory has been asked for already."""

    ahead: int  # samples, a power of two
    length: int  # of one sample's, in whole vectors
    addresses: Integers
    samples: Integers  # one more than the sample that each slot holds


@inlined
def new_ring(thread: Thread, x: Source) -> Ring:
    ahead, length = 1, round_up(x.shape.fields, LANES)
    while ahead * max(x.shape.columns, 1) * max(x.shape.row_bytes, 64) < _BYTES_AHEAD:
        ahead *= 2
    addresses = new_integers(thread, ahead * (length + 1))
    return Ring(ahead, length, addresses, addresses + ahead * length)


@inlined
def take_from(ring: Ring, sample: int, addresses: Integers) -> bool:
    slot = sample & (ring.ahead - 1)
    for at in range(0, ring.length, LANES):
        store(addresses + at, load(ring.addresses + slot * ring.length + at))
    return ring.samples[slot] == sample + 1


@inlined
def slot_for(ring: Ring, sample: int) -> Integers:
    slot = sample & (ring.ahead - 1)
    ring.samples[slot] = sample + 1
    return ring.addresses + slot * ring.length


class Reader(NamedTuple):
    x: Source
    width: int  # of a row
    pitch: int  # of the copies
    rows: Integers  # addresses; those past the last field, up to a whole vector of them, name zeros
    coming: Ring  # those of later samples
    zero: Any  # a real
    zeros: Reals
    copies: Reals
    spare: Reals  # room for one vector


@inlined
def _has_plain_rows(x: Source) -> bool:
    return x.shape.row_bytes > 0 and not x.shape.has_bags


@inlined
def _is_read_in_place(x: Source) -> bool:
    return _has_plain_rows(x) and x.shape.storage == REAL and not address_of(x.values)


@outlined
def open_reader(thread: Thread, x: Source) -> Reader:
    shape = x.shape
    width = shape.partners * shape.dim
    pitch, count = round_up(width, LANES), round_up(shape.fields, LANES)
    rows = new_integers(thread, count)
    spare = new_reals(thread, LANES + pitch * (1 if _is_read_in_place(x) else 1 + shape.fields))
    zeros = spare + LANES
    for f in range(count):
        rows[f] = address_of(zeros)
    return Reader(x, width, pitch, rows, new_ring(thread, x), thread.zero, zeros, zeros + pitch, spare)


@inlined
def bag_of(x: Source, sample: int, f: int) -> tuple[int, int]:
    """The range of a field's entries in the flattened ids. This is where offsets are checked."""
    if address_of(x.offsets):
        bag, last = f * x.batch + sample, x.shape.fields * x.batch
        first, stop = x.offsets[bag], x.offsets[bag + 1]
        if not 0 <= first <= stop <= x.entries or x.offsets[0] != 0 or x.offsets[last] != x.entries:
            raise IndexError
        return first, stop
    first = sample * x.shape.columns + fields_of(x).start[f]
    return first, first + fields_of(x).width[f]


@inlined
def checked_rows(ids: Any, offsets: Any, sizes: Any, paddings: Any) -> Any:
    """Table rows, or NO_ROW for padding, of vectors or scalars. This is where every id is checked."""
    present = (ids != paddings) | (paddings == NO_PADDING)
    if any_lane(present & ((ids < 0) | (ids >= sizes))):
        raise IndexError
    return where(present, ids + offsets, NO_ROW)


@inlined
def rows_of_fields(x: Source, sample: int, f: int) -> Any:
    """A vector of rows for the fields from f on, which are no bags."""
    about, ids = fields_of(x), load(x.ids + sample * x.shape.fields + f, x.shape.fields - f)
    return checked_rows(ids, load(about.offset + f), load(about.size + f), load(about.padding + f))


@inlined
def row_of_entry(x: Source, entry: int, f: int) -> int:
    """The same for one id of field f."""
    about = fields_of(x)
    return checked_rows(x.ids[entry], about.offset[f], about.size[f], about.padding[f])


@inlined
def share_of(x: Source, first: int, stop: int, f: int) -> float:
    """What each entry of a bag counts for."""
    if not fields_of(x).mean[f]:
        return 1.0
    count, padding = 0, fields_of(x).padding[f]
    for entry in range(first, stop):
        count += x.ids[entry] != padding
    return 1 / max(count, 1)


@inlined
def prefetch_rows(addresses: Integers, first: int, stop: int, step: int, reach: int) -> None:
    if reach == 0:
        for at in range(first, stop, step):
            prefetch(addresses[at])
    else:
        for at in range(first, stop, step):
            prefetch_row(addresses[at], reach)


@inlined
def prefetch_row(address: int, reach: int) -> None:
    """The cache lines from `address` to `address + reach`."""
    for line in range(address & -64, address + reach + 1, 64):
        prefetch(line)


@inlined
def _find_addresses(reader: Reader, sample: int, addresses: Integers) -> None:
    x, about = reader.x, fields_of(reader.x)
    for f in range(0, x.shape.fields, LANES):
        if x.shape.is_lookup:
            rows = rows_of_fields(x, sample, f)
        else:
            rows = where(load(about.width + f) == 0, NO_ROW, splat(sample))
        found = rows * load(about.row_stride + f) + load(about.address + f) + x.data
        store(addresses + f, where(rows == NO_ROW, address_of(reader.zeros), found))


@inlined
def read_fields(reader: Reader, sample: int, first: int, step: int) -> None:
    """Fill `reader.rows[first::step]` at least, and ask memory for the same rows of a later sample."""
    x = reader.x
    if _has_plain_rows(x):
        if not take_from(reader.coming, sample, reader.rows):
            _find_addresses(reader, sample, reader.rows)
        later = sample + reader.coming.ahead
        if later < x.batch:
            addresses = slot_for(reader.coming, later)
            _find_addresses(reader, later, addresses)
            prefetch_rows(addresses, first, x.shape.fields, step, x.shape.reach)
    if not _is_read_in_place(x):
        _copy_rows(reader, sample, first, step)


@inlined
def read_sample(reader: Reader, sample: int) -> None:
    read_fields(reader, sample, 0, 1)


@inlined
def row_of(reader: Reader, f: int) -> Reals:
    """Of the sample that was read last."""
    return pointer_to(reader.rows[f], reader.zeros)


@outlined
def _copy_rows(reader: Reader, sample: int, first_field: int, step: int) -> None:
    never_inline()
    x, size, ahead = reader.x, _stored_size(reader), reader.coming.ahead * reader.x.shape.columns
    for f in range(first_field, x.shape.fields, step):
        copy = reader.copies + f * reader.pitch
        if not _has_plain_rows(x):
            first, stop = bag_of(x, sample, f)
            sum_rows(reader, copy, sample, f, first, stop, share_of(x, first, stop, f), x.values, ahead)
        elif reader.rows[f] == address_of(reader.zeros):
            continue
        else:
            value = x.values[sample * x.shape.fields + f] if address_of(x.values) else reader.zero + 1
            for d in range(0, reader.width, LANES):
                store(
                    copy + d,
                    load_stored(reader.rows[f] + d * size, reader.width - d, x.shape.storage, copy) * value,
                )
        reader.rows[f] = address_of(copy)


@inlined
def _stored_size(reader: Reader) -> int:
    storage = reader.x.shape.storage
    return (
        bytes_in(reader.zeros)
        if storage == REAL
        else 4
        if storage == FLOAT32
        else 8
        if storage == FLOAT64
        else 2
    )


@inlined
def sum_rows(
    reader: Reader,
    copy: Reals,
    sample: int,
    f: int,
    first: int,
    stop: int,
    share: float,
    values: Reals,
    ahead: int,
) -> None:
    """Into `copy`: `share` times the sum of some entries' rows, each times its value if there are any.

    Memory is asked for the rows of the entries so far `ahead`.
    """
    x, shape, about, size = reader.x, reader.x.shape, fields_of(reader.x), _stored_size(reader)
    partners, dim = (1, reader.width) if shape.row_bytes else (shape.partners, shape.dim)
    for partner in range(partners):
        place = partner if shape.by_partner else f
        row_stride, d_stride = about.row_stride[place], about.d_stride[place]
        for d in range(0, dim, LANES):
            origin = x.data + about.address[place] + partner * about.partner_stride[place] + d * d_stride
            walk = f, first, stop, values, ahead, origin, row_stride, min(dim - d, LANES)
            if not shape.is_lookup:
                total = _load_row(
                    reader, origin + sample * row_stride, walk[7], shape.storage, d_stride, size
                )
            elif shape.storage == REAL and d_stride == size:  # the usual case gets a loop of its own
                total = _sum_entries(reader, walk, REAL, 0, 0)
            else:
                total = _sum_entries(reader, walk, shape.storage, d_stride, size)
            store(copy + partner * dim + d, total * share, dim - d)


@inlined
def _sum_entries(reader: Reader, walk: tuple, storage: int, d_stride: int, size: int) -> Any:
    f, first, stop, values, ahead, origin, row_stride, count = walk
    x, about, total = reader.x, fields_of(reader.x), splat(reader.zero)
    offset, ids, padding = about.offset[f], about.size[f], about.padding[f]
    for entry in range(first, stop):
        prefetch(origin + (x.ids[min(entry + ahead, x.entries - 1)] + offset) * row_stride)
        row = checked_rows(x.ids[entry], offset, ids, padding)
        if row != NO_ROW:
            numbers = _load_row(reader, origin + row * row_stride, count, storage, d_stride, size)
            total = fma(numbers, values[entry], total) if address_of(values) else total + numbers
    return total


@inlined
def _load_row(reader: Reader, address: int, count: int, storage: int, d_stride: int, size: int) -> Any:
    if d_stride != size:
        address = _bring_together(address_of(reader.spare), address, d_stride, size, count)
    return load_stored(address, count, storage, reader.zeros)


@outlined
def _bring_together(target: int, address: int, stride: int, size: int, count: int) -> int:
    never_inline()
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
    if storage == FLOAT64:
        return convert(load(pointer_to(address, float64), count), like)
    if storage == FLOAT32:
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
