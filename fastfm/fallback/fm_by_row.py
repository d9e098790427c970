"""FM's backward on the CPU, once for each table row and not for each id.

An id with the value v, in a sample whose sum over fields is `total` and whose gradient is g, sends its row
v g (total - v row). Over all the ids that name a row that is sum(v g total) - sum(v v g) row, and both sums
are over `[B, D]` tensors. So nothing of size B x F x D is gathered or scattered. The first-order weight of
the row gets sum(v g), from the same runs.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fastfm.common.pieces import pieces
from fastfm.fallback.linear import first_order_backward
from fastfm.gradients.groups import Route
from fastfm.gradients.runs import runs_of
from fastfm.gradients.tables import TableGradients
from fastfm.lookups.lookup import Lookup
from fastfm.lookups.reading import Samples, part, read, resolve, sample_size, select_rows

_SQUARABLE = 30  # a value beyond 2 to this power, or its inverse, could leave float32 once squared and summed


def applies(of_x: TableGradients) -> bool:
    return of_x.sole_route is not None and not of_x.x.layout.has_bags


def backward(
    grad: Tensor,
    total: Tensor,
    of_x: TableGradients,
    of_linear: TableGradients | None,
    exact_others: Callable[[Tensor], Tensor],
) -> None:
    """Samples whose `total` is not finite go through `exact_others`, which subtracts nothing."""
    x, route = of_x.x, of_x.sole_route
    assert route is not None
    if of_linear is not None and not (of_linear.sole_route and _reads_alike(of_linear.x, x)):
        first_order_backward(grad, of_linear)
        of_linear = None
    scale = read(grad).reshape(len(grad), -1)  # [B, 1], or [B, D]
    pushed, fields = scale * total, x.shape[1]
    sure = pushed.sum(1).isfinite()
    if x.values is not None:
        sure &= (read(x.values).frexp().exponent.abs() < _SQUARABLE).all(1)
    for samples, exact in _groups(x, sure):
        entries = resolve(x, samples)
        rows, live = of_x.targets(route, entries.rows, entries.present)
        runs = runs_of(route.stacked(rows).flatten(), None if live is None else live.flatten())
        values = None if entries.weight is None else route.pick(entries.weight).take(runs.order)
        by_sample = runs._replace(order=runs.order // fields)
        scales = part(scale, samples)
        slopes = by_sample.sum(scales, values)
        if exact:
            totals = runs.sum(
                route.pick(exact_others(read(x, samples)) * scales[:, None]).flatten(0, 1), values
            )
        else:
            own = slopes if values is None else by_sample.sum(scales, values * values)
            totals = by_sample.sum(part(pushed, samples), values)
            totals.addcmul_(_stored(x, route, runs.rows), own, value=-1)
        of_x.add_totals(runs.rows, totals)
        if of_linear is not None:
            of_linear.add_totals(runs.rows, slopes)


def _reads_alike(linear: Lookup, x: Lookup) -> bool:
    return (
        linear.ids is x.ids
        and linear.values is x.values
        and (linear.layout.fields, linear.layout.table_rows) == (x.layout.fields, x.layout.table_rows)
    )


def _groups(x: Lookup, sure: Tensor) -> Iterator[tuple[Samples, bool]]:
    """Pieces of the batch, and whether each needs the exact form."""
    # The more samples a piece has, the more of its rows repeat. Distinct rows take what a gather would.
    size = max(2 * x.shape[1], sample_size(x) // 8)
    if sure.all():
        yield from ((samples, False) for samples in pieces(len(sure), size, x.device))
        return
    for chosen, exact in ((sure.nonzero()[:, 0], False), ((~sure).nonzero()[:, 0], True)):
        for samples in pieces(len(chosen), sample_size(x) if exact else size, x.device):
            yield chosen[samples], exact


def _stored(x: Lookup, route: Route, rows: Tensor) -> Tensor:
    parts = [select_rows(table, own) for table, own in zip(x.tables, route.split(rows)[0], strict=True)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
