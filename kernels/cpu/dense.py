"""The gather alone, and the scatter alone."""

import math
from typing import Any

from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.pieces import pieces
from fastfm.kernels.cpu.bags import pool_bags
from fastfm.kernels.cpu.gather import open_reader, read_sample, row_of
from fastfm.kernels.cpu.launch import Kernel
from fastfm.kernels.cpu.sending import ENTRY_WORK, Sender
from fastfm.kernels.cpu.source import Source, source_of
from fastfm.kernels.cpu.threads import parts_for
from fastfm.kernels.cpu.vectors import LANES, load, store
from fastfm.kernels.cpu.workspace import Output, Thread, own_share
from fastfm.lookups.ids import some_samples
from fastfm.lookups.lookup import Embeddings, Lookup


@Kernel
def _gather(thread: Thread, out: Output, x: Source, first_sample: int, count: int) -> None:
    reader, fields = open_reader(thread, x), x.shape.fields
    width = reader.width
    first, stop = own_share(thread, 0, count)
    for sample in range(first, stop):
        read_sample(reader, first_sample + sample)
        for f in range(fields):
            row, target = row_of(reader, f), out + (sample * fields + f) * width
            if width == 1:
                target[0] = row[0]
            else:
                for d in range(0, width, LANES):
                    store(target + d, load(row + d, width - d), width - d)


def forward(outputs: list[Tensor], x: Embeddings, options: tuple = ()) -> None:
    out = outputs[0]
    (batch, fields, *row), real = out.shape, sum_dtype(out.dtype)
    entries = x.ids.numel() // batch + fields if isinstance(x, Lookup) and x.layout.has_bags else fields
    source, work = source_of(x, real), entries * (math.prod(row) + ENTRY_WORK)
    if isinstance(x, Lookup) and x.offsets is not None:
        return pool_bags(parts_for(batch * work), real, out=out, x=source)
    # Half precision passes through reals, a piece at a time.
    for each in [slice(0, batch)] if out.dtype is real else pieces(batch, work, out.device):
        count, piece = each.stop - each.start, some_samples(out, each)
        _gather(parts_for(count * work), real, out=piece, x=source, first_sample=each.start, count=count)


def backward(
    grad: Tensor, outputs: list[Tensor], gradients: list[Any], x: Embeddings, options: tuple
) -> None:
    sender = Sender(gradients[0], x, sum_dtype(grad.dtype))
    sender.add(grad, slice(0, len(grad)))
    sender.finish()
