"""Jagged bags, field by field as their ids lie, so that one field's rows stay in the cache."""

from fastfm.kernels.cpu.gather import (
    bag_of,
    checked_rows,
    open_reader,
    prefetch_row,
    share_of,
    sum_rows,
)
from fastfm.kernels.cpu.launch import Kernel
from fastfm.kernels.cpu.scatter import Sink, is_own, send, stacked
from fastfm.kernels.cpu.source import Source, fields_of
from fastfm.kernels.cpu.vectors import LANES, address_of, load, prefetch
from fastfm.kernels.cpu.workspace import Output, Reals, Thread, own_share
from fastfm.lookups.layout import NO_ROW

_AHEAD = 64  # entries


@Kernel
def pool_bags(thread: Thread, out: Output, x: Source) -> None:
    reader, fields = open_reader(thread, x), x.shape.fields
    first_sample, stop_sample = own_share(thread, 0, x.batch)
    for f in range(fields):
        for sample in range(first_sample, stop_sample):
            first, stop = bag_of(x, sample, f)
            pooled = out + (sample * fields + f) * reader.width
            prefetch_row(address_of(pooled + 8 * fields * reader.width), x.shape.reach)
            sum_rows(reader, pooled, sample, f, first, stop, share_of(x, first, stop, f), x.values, _AHEAD)


@Kernel
def scatter_bags(thread: Thread, sink: Sink, x: Source, grad: Reals) -> None:
    about, fields, width = fields_of(x), x.shape.fields, sink.width
    first_field, step = (thread.part, thread.parts) if sink.by_field else (0, 1)
    for f in range(first_field, fields, step):
        offset, size, padding = about.offset[f], about.size[f], about.padding[f]
        frozen, start = about.frozen[f], sink.starts[f]
        later, shift = (sink.numbers, 0) if address_of(sink.numbers) else (x.ids, start + offset)
        for sample in range(x.batch):
            first, stop = bag_of(x, sample, f)
            share, slopes = share_of(x, first, stop, f), grad + (sample * fields + f) * width
            prefetch_row(address_of(slopes + 8 * fields * width), sink.reach)
            for d in range(0, width, LANES):
                slope = load(slopes + d, width - d) * share
                for entry in range(first, stop):
                    later_row = later[min(entry + _AHEAD, x.entries - 1)] + shift
                    prefetch(address_of(sink.rows + later_row * width + d))
                    if address_of(sink.numbers):
                        row = sink.numbers[entry]
                    else:
                        row = stacked(checked_rows(x.ids[entry], offset, size, padding), frozen, start)
                    if row != NO_ROW and is_own(thread, sink, row):
                        weight = x.values[entry] if address_of(x.values) else thread.zero + 1
                        send(sink, sink.rows + row * width + d, slope, weight, width - d)
