"""Moving between a tile and a tuple of `[BLOCK]` tensors, which is each thread's array of registers."""

# Tuples of registers grow in compile-time loops, where mypy fixes their length.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl


@triton.constexpr_function
def halvings(count: int) -> int:
    """The exponent of the power of two that covers `count`."""
    return (count - 1).bit_length()


@triton.jit
def stack(rows: tl.tuple) -> tl.tensor:
    """The rows end to end, then rows of zeros up to a power of two."""
    LEVELS: tl.constexpr = halvings(len(rows))
    for _ in tl.static_range(2**LEVELS - len(rows)):
        rows += (tl.zeros(rows[0].shape, rows[0].dtype),)
    for _ in tl.static_range(LEVELS):
        joined = ()
        for i in tl.static_range(0, len(rows), 2):
            joined += (tl.trans(tl.join(rows[i], rows[i + 1])).reshape(2 * rows[i].numel),)
        rows = joined
    return rows[0]


@triton.jit
def unstack(flat: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """The reverse of `stack`."""
    rows = (flat,)
    for _ in tl.static_range(halvings(flat.numel // BLOCK)):
        halves = ()
        for i in tl.static_range(len(rows)):
            low, high = tl.split(tl.trans(rows[i].reshape(2, rows[i].numel // 2)))
            halves += (low, high)
        rows = halves
    return rows


@triton.jit
def locate_stack(block: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """The sample, row and d of each element in a stack of `ROWS` rows, over one block of columns.

    They broadcast to `[runs, RUN]`: a run of d shares its id, and moves as vectors.
    """
    RUN: tl.constexpr = min(DIM & -DIM, 16)
    run = tl.arange(0, 2 ** halvings(ROWS) * BLOCK // RUN)[:, None]
    index = block * (BLOCK // RUN) + run % (BLOCK // RUN)
    d = (index % (DIM // RUN)).to(tl.int32) * RUN + tl.arange(0, RUN)[None, :]
    return index // (DIM // RUN), run // (BLOCK // RUN), d


@triton.jit
def look_up(flat: tl.tensor, places: tl.tuple) -> tuple:
    """`flat[place]` for each of `places`. Registers have no addresses, so this goes through shared memory.

    That needs a block of several warps: within one, Triton would shuffle every row for every place.
    """
    return unstack(tl.gather(flat, stack(places), 0), places[0].numel)


@triton.jit
def sum_each(rows: tl.tuple) -> tl.tensor:
    """The sum of each row of `stack(rows)`. Threads first trade values, so that each adds within one row."""
    BLOCK: tl.constexpr = rows[0].numel
    COUNT: tl.constexpr = 2 ** halvings(len(rows))
    SHARE: tl.constexpr = BLOCK // COUNT  # threads to a row
    thread = tl.arange(0, BLOCK)
    places = ()
    for i in tl.static_range(COUNT):
        places += (thread // SHARE * BLOCK + (thread ^ (i * SHARE)),)  # no two lanes in one bank
    values = look_up(stack(rows), places)
    total = values[0]
    for i in tl.static_range(1, COUNT):
        total += values[i]
    return tl.sum(total.reshape(COUNT, SHARE), 1)
