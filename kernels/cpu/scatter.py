"""The one way that kernels send back the gradient of a source.

Each row of a table's gradient belongs to one thread, which adds to it in the order of the samples. So there
are no atomics, and the bits depend on neither the run nor the number of threads.
"""

from typing import Any, NamedTuple

from fastfm.kernels.cpu.compiling import inlined, outlined
from fastfm.kernels.cpu.gather import (
    Ring,
    bag_of,
    new_ring,
    open_reader,
    prefetch_rows,
    read_fields,
    read_sample,
    row_of,
    row_of_entry,
    rows_of_fields,
    share_of,
    slot_for,
    sum_rows,
    take_from,
)
from fastfm.kernels.cpu.launch import Kernel
from fastfm.kernels.cpu.source import Source, fields_of
from fastfm.kernels.cpu.vectors import (
    LANES,
    address_of,
    bytes_in,
    fma,
    lane_numbers,
    load,
    never_inline,
    pointer_to,
    splat,
    store,
    sum_lanes,
    where,
)
from fastfm.kernels.cpu.workspace import (
    Integers,
    Output,
    Reals,
    Thread,
    new_integers,
    new_reals,
    own_share,
    round_up,
)
from fastfm.lookups.layout import NO_ROW


class Sink(NamedTuple):
    rows: Reals  # [n, width]
    width: int
    reach: int  # as a source's
    adds: int  # to the rows of tables; or else `rows` is a dense input's gradient
    starts: Integers  # by field: its table's first row in `rows`, or NO_ROW
    numbers: Integers  # if present, each entry's row in `rows`, or NO_ROW
    by_field: int  # whether no two fields share a row
    first: int  # the samples to send
    stop: int


class Entries(NamedTuple):
    """The entries of one sample whose rows are this thread's: those at `range(first, count, step)`."""

    first_sample: int
    stop_sample: int
    first: int
    step: int
    first_field: int  # likewise, the fields that they may be of
    field_step: int
    fields: Integers
    targets: Integers  # the addresses of their rows in the sink
    coming: Ring  # those of later samples
    weights: Reals
    nowhere: Reals  # a row for entries that get no gradient


@inlined
def _has_one_entry_a_field(sink: Sink, x: Source) -> bool:
    """And no two threads' fields share a row."""
    return not sink.adds or (sink.by_field != 0 and not x.shape.has_bags)


@outlined
def open_entries(thread: Thread, sink: Sink, x: Source) -> Entries:
    room = round_up(x.shape.columns + 1, LANES)
    numbers, weights = new_integers(thread, 2 * room), new_reals(thread, room + sink.width)
    for at in range(room):
        numbers[at], weights[at] = at, 1
    # A dense gradient's rows go with their samples.
    samples = (sink.first, sink.stop) if sink.adds else own_share(thread, sink.first, sink.stop)
    by_field = (thread.part, thread.parts) if sink.by_field else (0, 1)
    listed = by_field if _has_one_entry_a_field(sink, x) else (0, 1)
    return Entries(
        samples[0], samples[1], listed[0], listed[1], by_field[0], by_field[1],
        numbers, numbers + room, new_ring(thread, x), weights, weights + room,
    )  # fmt: skip


@inlined
def stacked(rows: Any, frozen: Any, starts: Any) -> Any:
    """Table rows counted through the stacked tables, or NO_ROW for those that get no gradient."""
    return where((rows == NO_ROW) | (rows == frozen) | (starts == NO_ROW), NO_ROW, rows + starts)


@inlined
def _stacked_fields(x: Source, starts: Integers, sample: int, f: int) -> Any:
    return stacked(
        rows_of_fields(x, sample, f), load(fields_of(x).frozen + f), load(starts + f, x.shape.fields - f)
    )


@inlined
def _stacked_entry(x: Source, starts: Integers, entry: int, f: int) -> int:
    return stacked(row_of_entry(x, entry, f), fields_of(x).frozen[f], starts[f])


@inlined
def _find_targets(sink: Sink, x: Source, sample: int, targets: Integers, nowhere: Reals) -> None:
    fields = x.shape.fields
    for f in range(0, fields, LANES):
        if not sink.adds:
            rows = lane_numbers(targets) + (sample * fields + f)
        elif address_of(sink.numbers):
            rows = load(sink.numbers + sample * fields + f, fields - f)
        else:
            rows = _stacked_fields(x, sink.starts, sample, f)
        found = rows * (sink.width * bytes_in(nowhere)) + address_of(sink.rows)
        store(targets + f, where(rows == NO_ROW, address_of(nowhere), found))


@inlined
def list_entries(thread: Thread, sink: Sink, x: Source, entries: Entries, sample: int) -> int:
    """Fill `entries` for a sample, return their `count`, and ask memory for rows to come."""
    if not _has_one_entry_a_field(sink, x):
        return _list_one_by_one(thread, sink, x, entries, sample)
    fields, later = x.shape.fields, sample + entries.coming.ahead
    if not take_from(entries.coming, sample, entries.targets):
        _find_targets(sink, x, sample, entries.targets, entries.nowhere)
    if later < entries.stop_sample:
        targets = slot_for(entries.coming, later)
        _find_targets(sink, x, later, targets, entries.nowhere)
        prefetch_rows(targets, entries.first, fields, entries.step, sink.reach)
    if sink.adds and address_of(x.values):
        for f in range(0, fields, LANES):
            store(entries.weights + f, load(x.values + sample * fields + f, fields - f))
    return fields


@outlined
def _list_one_by_one(thread: Thread, sink: Sink, x: Source, entries: Entries, sample: int) -> int:
    never_inline()
    count = 0
    for f in range(entries.first_field, x.shape.fields, entries.field_step):
        first, stop = bag_of(x, sample, f)
        share = share_of(x, first, stop, f)
        for entry in range(first, stop):
            row = (
                sink.numbers[entry] if address_of(sink.numbers) else _stacked_entry(x, sink.starts, entry, f)
            )
            entries.fields[count], entries.targets[count] = f, address_of(sink.rows + row * sink.width)
            entries.weights[count] = share * x.values[entry] if address_of(x.values) else share
            count += (row != NO_ROW) & is_own(thread, sink, row)  # with no branch to miss
    prefetch_rows(entries.targets, 0, count, 1, sink.reach)
    return count


@inlined
def is_own(thread: Thread, sink: Sink, row: int) -> bool:
    """Of a row in one of this thread's fields. Sixteen neighbours go together, as narrow rows share lines."""
    return (sink.by_field != 0) | (
        (((row >> 4) * 0x9E3779B1) & 0xFFFFFFFF) * thread.parts >> 32 == thread.part
    )


@inlined
def entry_at(entries: Entries, at: int) -> tuple[int, Reals, Any]:
    """An entry's field, its row of the sink, and its weight."""
    return entries.fields[at], pointer_to(entries.targets[at], entries.nowhere), entries.weights[at]


@inlined
def send(sink: Sink, target: Reals, grad: Any, weight: Any, count: int) -> None:
    """The first `count` lanes of a gradient: added to a table's row, or stored in a dense input's."""
    store(target, fma(grad, weight, load(target, count, grad)) if sink.adds else grad, count)


@Kernel
def stack_rows(thread: Thread, rows: Integers, x: Source, starts: Integers) -> None:
    """Each entry's row, counted through the stacked tables."""
    fields = x.shape.fields
    first_sample, stop_sample = own_share(thread, 0, x.batch)
    for sample in range(first_sample, stop_sample):
        for f in range(0, 0 if x.shape.has_bags else fields, LANES):
            store(rows + sample * fields + f, _stacked_fields(x, starts, sample, f), fields - f)
        for f in range(fields if x.shape.has_bags else 0):
            first, stop = bag_of(x, sample, f)
            for entry in range(first, stop):
                rows[entry] = _stacked_entry(x, starts, entry, f)


@Kernel
def scatter_rows(thread: Thread, sink: Sink, x: Source, grad: Source) -> None:
    """`grad` holds the samples from `sink.first` on."""
    reader, entries, width = open_reader(thread, grad), open_entries(thread, sink, x), sink.width
    for sample in range(entries.first_sample, entries.stop_sample):
        count = list_entries(thread, sink, x, entries, sample)
        read_fields(reader, sample - sink.first, entries.first_field, entries.field_step)
        if width == 1 and sink.adds:
            for at in range(entries.first, count, entries.step):
                f, target, weight = entry_at(entries, at)
                target[0] += row_of(reader, f)[0] * weight
        else:
            for d in range(0, width, LANES):
                for at in range(entries.first, count, entries.step):
                    f, target, weight = entry_at(entries, at)
                    send(sink, target + d, load(row_of(reader, f) + d, width - d), weight, width - d)


@Kernel
def differentiate_values(thread: Thread, out: Output, x: Source, grad: Source, first_sample: int) -> None:
    """`grad` holds the samples from `first_sample` on."""
    reader, grads = open_reader(thread, x), open_reader(thread, grad)
    stored = new_reals(thread, reader.pitch)
    own_first, own_stop = own_share(thread, 0, grad.batch)
    for sample in range(own_first, own_stop):
        read_sample(grads, sample)
        for f in range(x.shape.fields):
            slopes = row_of(grads, f)
            first, stop = bag_of(x, first_sample + sample, f)
            share = share_of(x, first, stop, f)
            for entry in range(first, stop):
                if row_of_entry(x, entry, f) != NO_ROW:
                    sum_rows(reader, stored, sample, f, entry, entry + 1, share, pointer_to(0, stored), 0)
                    total = splat(thread.zero)
                    for d in range(0, reader.width, LANES):
                        total = fma(load(stored + d), load(slopes + d, reader.width - d), total)
                    out[entry] = sum_lanes(total)
