"""Higher-order FM. Level t holds, for each field, the sum over the sets of t fields that come before it."""

from typing import Any

from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import HOFMOptions
from fastfm.kernels.cpu.compiling import inlined
from fastfm.kernels.cpu.gather import Reader, open_reader, read_sample, row_of
from fastfm.kernels.cpu.launch import Kernel
from fastfm.kernels.cpu.scatter import Sink
from fastfm.kernels.cpu.sending import ENTRY_WORK, Sender
from fastfm.kernels.cpu.source import Source, source_of
from fastfm.kernels.cpu.threads import parts_for
from fastfm.kernels.cpu.vectors import LANES, fma, load, splat, store, sum_lanes
from fastfm.kernels.cpu.workspace import Output, Reals, Thread, new_reals, own_share
from fastfm.lookups.lookup import Embeddings


@inlined
def _new_levels(thread: Thread, fields: int, degree: int) -> Reals:
    """`[degree + 1, F, LANES]`. There is one set of no fields."""
    levels = new_reals(thread, (degree + 1) * fields * LANES)
    for at in range(fields * LANES):
        levels[at] = 1
    return levels


@inlined
def _fill_levels(levels: Reals, reader: Reader, d: int, degree: int) -> Any:
    """Up to level `degree`. Returns that level's sum over all the fields."""
    fields, total = reader.x.shape.fields, splat(reader.zero)
    for level in range(degree):
        below, total = levels + level * fields * LANES, splat(reader.zero)
        for f in range(level, fields):  # earlier fields end no set of that size
            store(below + (fields + f) * LANES, total)
            total = fma(load(below + f * LANES), load(row_of(reader, f) + d, reader.width - d), total)
    return total


@Kernel
def _forward(thread: Thread, out: Output, x: Source, degree: int) -> None:
    reader, levels = open_reader(thread, x), _new_levels(thread, x.shape.fields, degree)
    first, stop = own_share(thread, 0, x.batch)
    for sample in range(first, stop):
        read_sample(reader, sample)
        total = thread.zeros
        for d in range(0, reader.width, LANES):
            total += _fill_levels(levels, reader, d, degree)
        out[sample] = sum_lanes(total)


@Kernel
def _backward(thread: Thread, sink: Sink, x: Source, grad: Reals, degree: int) -> None:
    """A field completes a set from before it and a set from after it, of `degree - 1` fields together."""
    reader, fields, dim = open_reader(thread, x), x.shape.fields, x.shape.dim
    levels, after = _new_levels(thread, fields, degree), new_reals(thread, 2 * fields * LANES)
    slopes = after + fields * LANES
    first, stop = own_share(thread, sink.first, sink.stop)
    for sample in range(first, stop):
        read_sample(reader, sample)
        for d in range(0, dim, LANES):
            _fill_levels(levels, reader, d, degree - 1)
            for f in range(fields):
                store(after + f * LANES, splat(grad[sample]))
                store(slopes + f * LANES, thread.zeros)
            for level in range(degree - 1, -1, -1):
                total = thread.zeros
                for f in range(fields - 1, -1, -1):
                    later, before = load(after + f * LANES), load(levels + (level * fields + f) * LANES)
                    store(slopes + f * LANES, fma(before, later, load(slopes + f * LANES)))
                    store(after + f * LANES, total)
                    total = fma(later, load(row_of(reader, f) + d, dim - d), total)
            for f in range(fields):
                store(sink.rows + (sample * fields + f) * dim + d, load(slopes + f * LANES), dim - d)


def _parts(samples: int, x: Embeddings, options: HOFMOptions) -> int:
    _, fields, dim = x.shape
    return parts_for(samples * fields * (dim * options.degree + ENTRY_WORK))


def forward(outputs: list[Tensor], x: Embeddings, options: HOFMOptions) -> None:
    real, out = sum_dtype(x.dtype), outputs[0]
    _forward(_parts(len(out), x, options), real, out=out, x=source_of(x, real), degree=options.degree)


def backward(
    grad: Tensor, outputs: list[Tensor], gradients: list[Any], x: Embeddings, options: HOFMOptions
) -> None:
    real = sum_dtype(x.dtype)
    sender, grad = Sender(gradients[0], x, real), grad.to(real).contiguous()
    for sink, count in sender.sinks(owns_rows=False):
        _backward(
            _parts(count, x, options), real, sink=sink, x=sender.source, grad=grad, degree=options.degree
        )
    sender.finish()
