"""A whole training step of an FM or FFM with sparse updates, in one compiled call.

It is the ops' and the optimizer's own kernels, prepared once over buffers that stay where they are. Only
taking a batch and the loss are new here.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastfm.common.options import StepSettings
from fastfm.kernels.cpu import ffm, fm, optim
from fastfm.kernels.cpu.gather import prefetch_row
from fastfm.kernels.cpu.launch import (
    Integers,
    Kernel,
    Launch,
    Output,
    Packed,
    Positions,
    Program,
    Reals,
    Thread,
    own_share,
    pack,
)
from fastfm.kernels.cpu.numbering import number_rows
from fastfm.kernels.cpu.scatter import Sink, scatter_rows, stack_rows
from fastfm.kernels.cpu.sending import ENTRY_WORK
from fastfm.kernels.cpu.source import REAL, reach_of, source_of
from fastfm.kernels.cpu.threads import parts_for
from fastfm.kernels.cpu.vectors import LANES, address_of, load, store
from fastfm.lookups.arguments import lookup

_REAL = torch.float32


class Trained(NamedTuple):
    """A contiguous float32 parameter, and its optimizer's state."""

    weight: Tensor
    moments: list[Tensor]
    step: Tensor
    settings: StepSettings


class Examples(NamedTuple):
    ids: Tensor  # [N, F] int32
    labels: Tensor
    weights: Tensor | None
    is_logistic: bool  # or else the loss is an eighth of the squared error


@Kernel
def _take(thread: Thread, out: Integers, ids: Positions, chosen: Integers, batch: int, fields: int) -> None:
    first, stop = own_share(thread, 0, batch)
    for sample in range(first, stop):
        prefetch_row(address_of(ids + chosen[min(sample + 16, stop - 1)] * fields), 4 * fields)
        for f in range(0, fields, LANES):
            store(out + sample * fields + f, load(ids + chosen[sample] * fields + f, fields - f), fields - f)


@Kernel
def _differentiate_loss(
    thread: Thread,
    logits: Output,
    totals: Output,
    bias: Reals,
    labels: Reals,
    weights: Reals,
    chosen: Integers,
    batch: int,
    is_logistic: int,
) -> None:
    """`logits` become the mean loss's gradient. Each thread's `totals` are its loss and bias gradient."""
    first, stop = own_share(thread, 0, batch)
    for sample in range(first, stop):
        prefetch_row(address_of(labels + chosen[sample]), 0)
    losses, slopes = 0.0, 0.0
    for sample in range(first, stop):
        logit, label = logits[sample] + bias[0], labels[chosen[sample]]
        if is_logistic:
            odds = math.exp(-abs(logit))
            loss, mean = (
                max(logit, 0) - logit * label + math.log(1 + odds),
                (1 if logit > 0 else odds) / (1 + odds),
            )
        else:
            loss, mean = (logit - label) ** 2 / 8, label + (logit - label) / 4
        weight = weights[chosen[sample]] if address_of(weights) else 1
        logits[sample] = weight * (mean - label) / batch
        losses, slopes = losses + weight * loss, slopes + logits[sample]
    totals[2 * thread.part], totals[2 * thread.part + 1] = losses, slopes


@Kernel
def _pass_on(
    thread: Thread,
    totals: Output,
    parts: int,
    count: Integers,
    first: Integers,
    second: Integers,
    third: Integers,
) -> None:
    """Sum the threads' `totals` into the first, and tell three later launches the count of distinct rows."""
    for at in range(2, 2 * parts):
        totals[at % 2] += totals[at]
    first[0] = second[0] = third[0] = count[0]


@Kernel
def _clear(thread: Thread, sums: Output, linear_sums: Output, distinct: int, width: int) -> None:
    first, stop = own_share(thread, 0, distinct)
    for at in range(first * width, stop * width):
        sums[at] = 0
    for at in range(first, stop):
        linear_sums[at] = 0


class WholeStep:
    def __init__(
        self, trained: list[Trained], examples: Examples, batch: int, rule: str, field_aware: bool
    ) -> None:
        """`trained` has the table, the first-order weights and the bias."""
        (rows, width), fields = trained[0].weight.shape, examples.ids.shape[1]
        ids = examples.ids.new_zeros(batch, fields, dtype=torch.int64)
        x, linear = (lookup(ids, each.weight) for each in trained[:2])
        parts, most = parts_for(ids.numel() * (width + ENTRY_WORK)), min(ids.numel(), rows)
        chosen, numbers, distinct = (
            ids.new_zeros(batch),
            torch.empty_like(ids),
            ids.new_zeros(ids.numel() + 1),
        )
        starts, zeros = ids.new_zeros(fields), x.tables[0].new_zeros
        logits, saved, totals, sums = (
            zeros(batch),
            zeros(batch, 2, 1 if field_aware else width),
            zeros(2 * parts),
            (zeros(most, width), zeros(most, 1)),
        )
        source, linear_source = source_of(x, _REAL), source_of(linear, _REAL)
        by_field = _have_own_rows(examples.ids)

        def sink(of: Tensor) -> Packed:
            size = of.shape[1]
            return pack(
                Sink(
                    of.data_ptr(), size, reach_of(4 * size), True, 0, numbers.data_ptr(), by_field, 0, batch
                ),
                of,
            )

        if field_aware:
            dim, lanes = ffm.sizes_of(x)
            shared = {"x": source, "dim": dim, "reduce": ffm.ALL}
            forward = ffm.forward_kernel.prepare(_REAL, lanes, out=logits, linear=linear_source, **shared)
            backward = ffm.backward_kernel.prepare(_REAL, lanes, sink=sink(sums[0]), grad=logits, **shared)
        else:
            shared = {"x": source, "sums": saved, "per_dim": False}
            forward = fm.forward_kernel.prepare(_REAL, out=logits, linear=linear_source, **shared)
            backward = fm.backward_kernel.prepare(_REAL, sink=sink(sums[0]), grad=logits, **shared)
        updates = [
            _update(rule, each, touched, total)
            for each, touched, total in zip(
                trained, (distinct, distinct, starts), (*sums, totals[1:2, None]), strict=True
            )
        ]
        clear = _clear.prepare(_REAL, sums=sums[0], linear_sums=sums[1], distinct=0, width=width)
        counts = dict(
            zip(
                ("first", "second", "third"),
                (each.argument("distinct") for each in (*updates[:2], clear)),
                strict=True,
            )
        )
        loss = {
            "bias": trained[2].weight,
            "labels": examples.labels,
            "weights": examples.weights,
            "is_logistic": examples.is_logistic,
        }
        this_batch = {"chosen": chosen, "batch": batch}
        slopes = source_of(logits.as_strided(linear.shape, (1, 0, 0)), _REAL)
        linear_backward = scatter_rows.prepare(_REAL, sink=sink(sums[1]), x=linear_source, grad=slopes)
        self._program = Program(
            (parts, [
                _take.prepare(_REAL, out=ids, ids=examples.ids, fields=fields, **this_batch),
                forward,
                _differentiate_loss.prepare(_REAL, logits=logits, totals=totals, **loss, **this_batch),
                stack_rows.prepare(_REAL, rows=numbers, x=source, starts=starts),
            ]),
            (1, [
                number_rows.prepare(_REAL, keys=numbers, count=numbers.numel(), span=rows, distinct=distinct),
                _pass_on.prepare(_REAL, totals=totals, parts=parts, count=distinct[-1:], **counts),
                updates[2],
            ]),
            (parts, [backward, linear_backward]),
            (parts, [*updates[:2], clear]),
        )  # fmt: skip
        self._chosen, self._totals = chosen.numpy(), totals.numpy()
        self._clocks = [
            (each.step.numpy(), each.settings, update.argument("rate").numpy().view(np.float64))
            for each, update in zip(trained, updates, strict=True)
        ]

    def __call__(self, rows: Tensor, loss: Tensor) -> None:
        """Train on `[batch]` rows of the examples, and add their summed loss to `loss`."""
        self._chosen[:] = rows.numpy()
        for step, settings, rate in self._clocks:
            step += 1
            rate[0] = settings.rate(float(step))
        self._program()
        loss.numpy()[...] += self._totals[0]


def _update(rule: str, trained: Trained, rows: Tensor, totals: Tensor) -> Launch:
    means, squares = (None, None, *trained.moments)[-2:]
    return optim.update_kernel.prepare(
        _REAL,
        weights=pack(optim.Weights(trained.weight.data_ptr(), REAL, True, 0), trained.weight),
        means=means,
        squares=squares,
        rows=rows,
        totals=totals,
        distinct=1,
        width=totals.shape[1],
        rule=optim.RULES[rule],
        rate=0.0,
        settings=pack(trained.settings),
    )


def _have_own_rows(ids: Tensor) -> bool:
    """Whether the columns' ranges of rows lie apart."""
    lowest, highest = (each.sort().values for each in ids.aminmax(dim=0))
    return bool((highest[:-1] < lowest[1:]).all())
