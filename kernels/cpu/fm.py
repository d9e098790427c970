"""FM and bi-interaction.

Each field meets the sum of those before it, so nothing cancels. The backward gets the sum over fields as its
term of largest magnitude, `peak`, and the `rest`; the sum of a field's others is then `rest + (peak - x_i)`.
"""

from typing import Any

from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import FMOptions
from fastfm.kernels.cpu.gather import first_order, open_reader, read_fields, read_sample, row_of
from fastfm.kernels.cpu.launch import Kernel
from fastfm.kernels.cpu.scatter import Sink, entry_at, list_entries, open_entries, send
from fastfm.kernels.cpu.sending import ENTRY_WORK, Sender, send_first_order
from fastfm.kernels.cpu.source import Source, source_of
from fastfm.kernels.cpu.threads import parts_for
from fastfm.kernels.cpu.vectors import LANES, address_of, fma, load, magnitude, splat, store, sum_lanes, where
from fastfm.kernels.cpu.workspace import Output, Reals, Thread, own_share
from fastfm.lookups.lookup import Embeddings


@Kernel
def forward_kernel(
    thread: Thread, out: Output, sums: Output, x: Source, linear: Source, per_dim: int
) -> None:
    reader, weights = open_reader(thread, x), open_reader(thread, linear)
    dim, zero = x.shape.dim, splat(thread.zero)
    first, stop = own_share(thread, 0, x.batch)
    for sample in range(first, stop):
        read_sample(reader, sample)
        result = zero
        for d in range(0, dim, LANES):
            pairs, peak, rest, size = zero, zero, zero, zero
            if address_of(sums):
                for f in range(x.shape.fields):
                    row = load(row_of(reader, f) + d, dim - d)
                    pairs = fma(peak + rest, row, pairs)
                    is_peak = magnitude(row) > size
                    size = where(size > magnitude(row), size, magnitude(row))  # faster than through `peak`
                    peak, rest = where(is_peak, row, peak), rest + where(is_peak, peak, row)
                store(sums + 2 * sample * dim + d, peak, dim - d)
                store(sums + (2 * sample + 1) * dim + d, rest, dim - d)
            else:
                for f in range(x.shape.fields):
                    row = load(row_of(reader, f) + d, dim - d)
                    pairs, rest = fma(rest, row, pairs), rest + row
            if per_dim:
                store(out + sample * dim + d, pairs, dim - d)
            result += pairs
        if not per_dim:
            out[sample] = sum_lanes(result) + first_order(weights, sample)


@Kernel
def backward_kernel(thread: Thread, sink: Sink, x: Source, grad: Reals, sums: Reals, per_dim: int) -> None:
    reader, entries, dim = open_reader(thread, x), open_entries(thread, sink, x), x.shape.dim
    for sample in range(entries.first_sample, entries.stop_sample):
        count = list_entries(thread, sink, x, entries, sample)
        read_fields(reader, sample, entries.first_field, entries.field_step)
        for d in range(0, dim, LANES):
            peak, rest = (
                load(sums + 2 * sample * dim + d, dim - d),
                load(sums + (2 * sample + 1) * dim + d, dim - d),
            )
            scale = load(grad + sample * dim + d, dim - d) if per_dim else splat(grad[sample])
            for at in range(entries.first, count, entries.step):
                f, target, weight = entry_at(entries, at)
                row = load(row_of(reader, f) + d, dim - d)
                send(sink, target + d, scale * where(row == peak, rest, rest + (peak - row)), weight, dim - d)


def forward(outputs: list[Tensor], x: Embeddings, linear: Embeddings | None, options: FMOptions) -> None:
    (batch, fields, dim), real = x.shape, sum_dtype(x.dtype)
    forward_kernel(
        parts_for(batch * fields * (dim + ENTRY_WORK)),
        real,
        out=outputs[0],
        sums=outputs[1] if len(outputs) == 2 else None,
        x=source_of(x, real),
        linear=source_of(linear, real),
        per_dim=options.per_dim,
    )


def backward(
    grad: Tensor,
    outputs: list[Tensor],
    gradients: list[Any],
    x: Embeddings,
    linear: Embeddings | None,
    options: FMOptions,
) -> None:
    real, sender = outputs[1].dtype, None
    grad = grad.to(real).contiguous()
    if gradients[0] is not None:
        sender = Sender(gradients[0], x, real)
        for sink, count in sender.sinks(owns_rows=True):
            parts = parts_for(count * sender.fields * (sender.width + ENTRY_WORK))
            backward_kernel(
                parts, real, sink=sink, x=sender.source, grad=grad, sums=outputs[1], per_dim=options.per_dim
            )
        sender.finish()
    send_first_order(grad, gradients[1], linear, real, sender)
