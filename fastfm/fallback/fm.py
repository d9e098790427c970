"""The factorization machine's sum over pairs.

The usual (sum^2 - sum of squares) / 2 is the cheapest form, but cancels when one field is much larger than
the rest. That shows in its result, so a CPU uses it and then redoes just those samples without subtracting.
The backward gets each sample's sum over fields, or infinity where it must do likewise; `fm_by_row` has
the backward of a large lookup.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.options import FMOptions
from fastfm.common.pieces import pieces
from fastfm.fallback import fm_by_row
from fastfm.fallback.linear import first_order_backward, with_first_order
from fastfm.fallback.precision import has_exact_cpu_matmul
from fastfm.gradients.tables import TableGradients
from fastfm.lookups.lookup import Embeddings, Lookup
from fastfm.lookups.reading import part, read, sample_size

_MOST_CANCELLED = 8  # the usual form may lose three bits
_FEW_FIELDS = 64  # up to here a product with an F x F mask beats a running sum
_SMALL = 2**16  # elements, up to which the number of calls decides


def evaluate(x: Tensor, linear: Tensor | None, options: FMOptions) -> Tensor:
    pairs = _running_pairs(read(x))
    return pairs if options.per_dim else with_first_order(pairs.sum(1), linear)


def _running_pairs(rows: Tensor) -> Tensor:
    return (rows[:, :-1].cumsum(1) * rows[:, 1:]).sum(1)


@functools.lru_cache
def _masks(fields: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`[1, F, F]`: for each field, those before it, and all but itself."""
    before = torch.ones(1, fields, fields, dtype=dtype, device="cpu").tril(-1)
    return before, before + before.mT


def _masking_pays(rows: Tensor) -> bool:
    return rows.shape[1] <= _FEW_FIELDS and has_exact_cpu_matmul(rows)


def _masked_sums(rows: Tensor, all_others: bool) -> Tensor:
    batch, fields, _ = rows.shape
    return torch.bmm(_masks(fields, rows.dtype)[all_others].expand(batch, fields, fields), rows)


def _exact_pairs(rows: Tensor) -> Tensor:
    """`[b, D]`, with no subtraction."""
    return _masked_sums(rows, False).mul_(rows).sum(1) if _masking_pays(rows) else _running_pairs(rows)


def _exact_others(rows: Tensor) -> Tensor:
    """`[b, F, D]`: for each field the sum of the others, with no subtraction."""
    if _masking_pays(rows):
        return _masked_sums(rows, True)
    padded = F.pad(rows, (0, 0, 1, 1))
    return padded[:, :-2].cumsum(1) + padded[:, 2:].flip(1).cumsum(1).flip(1)


def _tries_usual_form(x: Embeddings) -> bool:
    """Picking out samples would make any other device wait."""
    return math.prod(x.shape) > _SMALL and x.device.type == "cpu"


def _checked_pairs(x: Embeddings, total: Tensor) -> Tensor:
    """`[B, D]`. `total` gets the sum over fields."""
    squares = torch.empty_like(total)
    for samples in pieces(len(total), sample_size(x), x.device):
        rows = read(x, samples)
        torch.sum(rows, 1, out=total[samples])
        torch.sum(rows * rows if isinstance(x, Tensor) else rows.mul_(rows), 1, out=squares[samples])
    bound = squares.sum(1).div_(_MOST_CANCELLED)
    twice = squares.neg_().addcmul_(total, total)
    size = twice.abs().sum(1)
    doubtful = ((size >= bound) & (size < math.inf)).logical_not_().nonzero()[:, 0]
    pairs = twice.mul_(0.5)
    for piece in pieces(len(doubtful), sample_size(x), x.device):
        chosen = doubtful[piece]
        pairs[chosen], total[chosen] = _exact_pairs(read(x, chosen)), math.inf
    return pairs


def forward(outputs: Sequence[Tensor], x: Embeddings, linear: Lookup | None, options: FMOptions) -> None:
    out, *saved = outputs
    if _tries_usual_form(x):
        total = saved[0] if saved else out.new_empty(len(out), x.shape[2], dtype=sum_dtype(x.dtype))
        pairs = _checked_pairs(x, total)
    else:
        parts = [_exact_pairs(read(x, samples)) for samples in pieces(len(out), sample_size(x), x.device)]
        pairs = parts[0] if len(parts) == 1 else torch.cat(parts)
        if saved:
            saved[0].fill_(math.inf)
    out.copy_(pairs if options.per_dim else with_first_order(pairs.sum(1), linear))


def backward(
    grad: Tensor,
    outputs: Sequence[Tensor],
    gradients: Sequence[Any],
    x: Embeddings,
    linear: Lookup | None,
    options: FMOptions,
) -> None:
    of_x, of_linear = gradients
    usual = _tries_usual_form(x)
    if usual and isinstance(of_x, TableGradients) and fm_by_row.applies(of_x):
        fm_by_row.backward(grad, outputs[1], of_x, of_linear, _exact_others)
        return
    first_order_backward(grad, of_linear)
    if of_x is None:
        return
    batch, _, dim = x.shape
    grad = grad.unsqueeze(1) if options.per_dim else grad.view(batch, 1, 1).expand(batch, 1, dim)
    for samples in pieces(batch, sample_size(x), x.device):
        rows = read(x, samples)
        if usual:
            total = outputs[1][samples]
            doubtful = total[:, 0].isinf().nonzero()[:, 0]
            others = total[:, None] - rows
            if len(doubtful):
                others[doubtful] = _exact_others(rows.index_select(0, doubtful))
        else:
            others = _exact_others(rows)
        scale = read(grad, samples).contiguous()  # so that the product runs along whole fields
        if isinstance(of_x, TableGradients):
            of_x.add(samples, others.mul_(scale))
        else:
            torch.mul(others, scale, out=part(of_x, samples))
