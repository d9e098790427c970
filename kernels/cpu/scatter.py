"""The one way that kernels send back the gradient of a source.

Each row of a table's gradient belongs to one thread, which adds to it in the order of the samples. So there
are no atomics, and the bits depend on neither the run nor the number of threads.
"""

from typing import Any, NamedTuple

from fastfm.kernels.cpu.compiling import inlined, outlined
from fastfm.kernels.cpu.gather import (
    bag_of,
    find_row,
    open_reader,
    prefetch_bytes,
    read_row,
    share_of,
    sum_rows,
)
from fastfm.kernels.cpu.launch import (
    Integers,
    Kernel,
    Output,
    Reals,
    Thread,
    new_integers,
    new_reals,
    own_share,
)
from fastfm.kernels.cpu.source import Field, Source
from fastfm.kernels.cpu.vectors import (
    LANES,
    address_of,
    bytes_in,
    fma,
    load,
    pointer_to,
    splat,
    store,
    sum_lanes,
)
from fastfm.lookups.layout import NO_ROW

_BLOCK = 2048  # entries that a thread lists at a time
AHEAD = 16  # entries whose rows are on their way from memory


class Sink(NamedTuple):
    rows: Reals  # [n, width]
    width: int
    adds: int  # to the rows of tables; or else `rows` is a dense input's gradient
    starts: Integers  # by field: its table's first row in `rows`, or NO_ROW
    numbers: Integers  # if present, each entry's row in `rows`, or NO_ROW
    by_field: int  # whether no two fields share a row
    first: int  # the samples to send
    stop: int


class Entries(NamedTuple):
    """A block of the entries whose rows are this thread's, in the order of the samples."""

    samples: Integers
    fields: Integers
    rows: Integers
    weights: Reals
    count: Integers  # one number
    next_sample: Integers  # likewise


@inlined
def _target(x: Source, entry: int, field: Field, start: int) -> int:
    row = find_row(x, entry, field)
    return NO_ROW if (row == NO_ROW) | (row == field.frozen) | (start == NO_ROW) else start + row


@outlined
def open_entries(thread: Thread, sink: Sink, x: Source) -> Entries:
    longest = x.shape.columns  # of a sample's entries
    for sample in range(sink.first, sink.stop if address_of(x.offsets) else 0):
        count = 0
        for f in range(x.shape.fields):
            first, stop = bag_of(x, sample, x.shape.about[f])
            count += stop - first
        longest = max(longest, count)
    room = _BLOCK + longest + AHEAD
    numbers = new_integers(thread, 3 * room + 2)
    numbers[3 * room + 1] = sink.first if sink.adds else own_share(thread, sink.first, sink.stop)[0]
    return Entries(
        numbers,
        numbers + room,
        numbers + 2 * room,
        new_reals(thread, room),
        numbers + 3 * room,
        numbers + 3 * room + 1,
    )


@outlined
def list_entries(thread: Thread, sink: Sink, x: Source, entries: Entries) -> bool:
    """Fill `entries` with the next block. False after the last."""
    sample, count, shape = entries.next_sample[0], 0, x.shape
    if not sink.adds:  # a dense gradient's rows go with their samples
        stop = own_share(thread, sink.first, sink.stop)[1]
        while sample < stop and count < _BLOCK:
            for f in range(shape.fields):
                count = _list(entries, count, sample, f, sample * shape.fields + f, 1.0, True)
            sample += 1
    else:
        first_field, step = (thread.part, thread.parts) if sink.by_field else (0, 1)
        while sample < sink.stop and count < _BLOCK:
            for f in range(first_field, shape.fields, step):
                field = shape.about[f]
                first, stop = bag_of(x, sample, field)
                share = share_of(x, first, stop, field)
                for entry in range(first, stop):
                    row = (
                        sink.numbers[entry]
                        if address_of(sink.numbers)
                        else _target(x, entry, field, sink.starts[f])
                    )
                    # Sixteen neighbours go together, since narrow rows share cache lines.
                    owner = (((row >> 4) * 0x9E3779B1) & 0xFFFFFFFF) * thread.parts >> 32
                    weight = share * x.values[entry] if address_of(x.values) else share
                    is_own = (row != NO_ROW) & ((sink.by_field != 0) | (owner == thread.part))
                    count = _list(entries, count, sample, f, row, weight, is_own)
            sample += 1
    entries.count[0], entries.next_sample[0] = count, sample
    return count > 0


@inlined
def _list(entries: Entries, count: int, sample: int, f: int, row: int, weight: float, kept: bool) -> int:
    """Without a branch, which would be unpredictable."""
    entries.samples[count], entries.fields[count] = sample, f
    entries.rows[count], entries.weights[count] = row, weight
    return count + kept


@inlined
def open_entry(sink: Sink, entries: Entries, at: int) -> tuple[int, int, Reals, Any]:
    """An entry's sample, field, row of the sink and weight. Also asks memory for a later entry's row."""
    later = sink.rows + entries.rows[at + AHEAD] * sink.width
    prefetch_bytes(address_of(later), sink.width * bytes_in(later))
    return (
        entries.samples[at],
        entries.fields[at],
        sink.rows + entries.rows[at] * sink.width,
        entries.weights[at],
    )


@inlined
def send(sink: Sink, target: Reals, grad: Any, weight: Any, count: int) -> None:
    """The first `count` lanes of a gradient: added to a table's row, or stored in a dense input's."""
    store(target, fma(grad, weight, load(target, count, grad)) if sink.adds else grad, count)


@Kernel
def find_targets(thread: Thread, targets: Integers, x: Source, starts: Integers) -> None:
    """Each entry's row, counted through the stacked tables."""
    first_sample, stop_sample = own_share(thread, 0, x.batch)
    for sample in range(first_sample, stop_sample):
        for f in range(x.shape.fields):
            field = x.shape.about[f]
            first, stop = bag_of(x, sample, field)
            for entry in range(first, stop):
                targets[entry] = _target(x, entry, field, starts[f])


@Kernel
def scatter_rows(thread: Thread, sink: Sink, x: Source, grad: Source) -> None:
    """`grad` holds the samples from `sink.first` on."""
    reader, entries = open_reader(thread, grad), open_entries(thread, sink, x)
    while list_entries(thread, sink, x, entries):
        for at in range(entries.count[0]):
            sample, f, target, weight = open_entry(sink, entries, at)
            row = read_row(reader, sample - sink.first, f)
            if sink.width == 1 and sink.adds:
                target[0] += row[0] * weight
            else:
                for d in range(0, sink.width, LANES):
                    send(sink, target + d, load(row + d, sink.width - d), weight, sink.width - d)


@Kernel
def differentiate_values(thread: Thread, out: Output, x: Source, grad: Source, first_sample: int) -> None:
    """`grad` holds the samples from `first_sample` on."""
    reader, grads = open_reader(thread, x), open_reader(thread, grad)
    stored = new_reals(thread, reader.pitch)
    own_first, own_stop = own_share(thread, 0, grad.batch)
    for sample in range(own_first, own_stop):
        for f in range(x.shape.fields):
            field, slopes = x.shape.about[f], read_row(grads, sample, f)
            first, stop = bag_of(x, first_sample + sample, field)
            share = share_of(x, first, stop, field)
            for entry in range(first, stop):
                if find_row(x, entry, field) != NO_ROW:
                    sum_rows(reader, stored, sample, f, entry, entry + 1, share, pointer_to(0, stored))
                    total = splat(thread.zero)
                    for d in range(0, reader.width, LANES):
                        total = fma(load(stored + d), load(slopes + d, reader.width - d), total)
                    out[entry] = sum_lanes(total)
