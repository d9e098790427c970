"""Combining a block's additions to one row: atomics on one address queue, and one id can fill a column."""

import triton
import triton.language as tl

_BITS = tl.constexpr(20)  # of a row's digest, which leaves room for 2,048 entries
_DIGEST = tl.constexpr(2**20 - 1)


@triton.jit
def combine_duplicates(row: tl.tensor, grad: tl.tensor, live: tl.tensor, ROUNDS: tl.constexpr) -> tuple:
    """Sum the `grad` `[N, D]` of equal `row`s `[N, 1]`. Returns it, and which `live` entries remain to add.

    Each round the first entry not yet looked at collects its duplicates. A row is found with the
    probability of its share of the block, so a few rounds take the hot ones, and the rest do no harm.
    """
    # Flat and in 32 bits, since a warp finds such a minimum in one instruction.
    N: tl.constexpr = row.shape[0]
    flat, pending = row.reshape(N), live.reshape(N)
    lane, digest = tl.arange(0, N), (flat ^ (flat >> _BITS)).to(tl.int32) & _DIGEST
    ticket = (lane << _BITS) | digest  # one reduction finds both the first entry and its digest
    follows, turn = lane, tl.zeros((N,), tl.int32)
    for n in tl.static_range(1, ROUNDS + 1):
        leader = tl.min(tl.where(pending, ticket, 2**31 - 1))
        same = pending & (digest == (leader & _DIGEST))
        follows, turn = tl.where(same, leader >> _BITS, follows), tl.where(same, n, turn)
        pending &= ~same
    turn = tl.where(tl.gather(flat, follows, 0) == flat, turn, 0)  # rows may differ and share a digest
    role = tl.where(follows == lane, turn, -turn)[:, None]  # n leads round n, and -n follows
    for n in tl.static_range(1, ROUNDS + 1):
        grad = tl.where(role == n, tl.sum(tl.where(tl.abs(role) == n, grad, 0.0), 0, keep_dims=True), grad)
    return grad, live & (role >= 0)
