"""Combining a block's additions to one row: atomics on one address queue, and one id can fill a column."""

import triton
import triton.language as tl


@triton.jit
def combine_duplicates(row: tl.tensor, grad: tl.tensor, live: tl.tensor, ROUNDS: tl.constexpr) -> tuple:
    """Sum the `grad` `[N, D]` of equal `row`s `[N, 1]`. Returns it, and which `live` entries remain to add.

    Each round the first entry not yet looked at collects its duplicates. A row is found with the
    probability of its share of the block, so a few rounds take the hot ones, and the rest do no harm.
    """
    lane = tl.arange(0, row.shape[0])[:, None].to(tl.int64)
    ticket = (lane << 48) | row  # one reduction finds both the first entry and its row
    pending = live
    for _ in tl.static_range(ROUNDS):
        leader = tl.min(tl.where(pending, ticket, 2**62), 0, keep_dims=True)
        same = pending & (row == (leader & (2**48 - 1)))
        leads = ticket == leader
        grad = tl.where(leads, tl.sum(tl.where(same, grad, 0.0), 0, keep_dims=True), grad)
        live = live & (leads | ~same)
        pending = pending & ~same
    return grad, live
