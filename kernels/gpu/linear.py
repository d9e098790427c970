"""The first-order term: summed inside an op's forward kernel, and sent back by the plain scatter."""

import triton
import triton.language as tl
from torch import Tensor

from fastfm.gradients.tables import TableGradients
from fastfm.kernels.gpu.dense import scatter
from fastfm.kernels.gpu.gather import load_rows
from fastfm.kernels.gpu.source import Source
from fastfm.lookups.lookup import Lookup


@triton.jit
def first_order(
    linear: Source, batch: tl.tensor, first: tl.tensor, SAMPLES: tl.constexpr, FIELDS: tl.constexpr
) -> tl.tensor:
    """`[SAMPLES]`: the sum over fields, from sample `first` on. A flat tile needs no change of layout."""
    S: tl.constexpr = linear.spec
    UNROLL: tl.constexpr = 1 if S.has_bags else max(min((S.fields + FIELDS - 1) // FIELDS, 4), 1)
    lane, zero = tl.arange(0, SAMPLES * FIELDS), tl.full((), 0, tl.int32)
    total = tl.zeros(lane.shape, tl.float64 if S.double else tl.float32)
    for start in range(0, S.fields, FIELDS * UNROLL):
        for step in tl.static_range(UNROLL):
            total += load_rows(
                linear, batch, first + lane // FIELDS, lane % FIELDS + start + step * FIELDS, zero, zero
            )
    return tl.sum(total.reshape(SAMPLES, FIELDS), 1)


def backward(grad: Tensor, gradient: TableGradients | None, linear: Lookup | None) -> None:
    """Every field of a sample gets that sample's `grad`."""
    if gradient is not None and linear is not None:
        scatter(grad[:, None, None].expand(linear.shape), gradient, linear)
