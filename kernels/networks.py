"""Sorting networks (Batcher's odd-even merge), worked out at compile time."""

import functools
from dataclasses import dataclass


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """Each (i, j) of `steps` appends the larger and then the smaller of values i and j to the list of values.

    `outputs` then names the results in falling order. Triton's tuples can grow, but not be assigned to.
    """

    steps: tuple[tuple[int, int], ...]
    outputs: tuple[int, ...]

    def __repr__(self) -> str:  # names the kernel in Triton's disk cache
        return f"Network({hash((self.steps, self.outputs))})"


def top_exchanges(ordered: int, fresh: int, k: int) -> tuple[list[tuple[int, int]], list[int]]:
    """Find the `k` largest of `ordered` wires that fall already, followed by `fresh` wires in any order.

    Returns the steps (i, j), each leaving the larger on wire i, and the results' wires in falling order.
    """
    steps: list[tuple[int, int]] = []

    def merge(a: list[int], b: list[int]) -> list[int]:
        if not a or not b:
            return a + b
        if len(a) == len(b) == 1:
            steps.append((a[0], b[0]))
            return a + b
        evens, odds = merge(a[::2], b[::2]), merge(a[1::2], b[1::2])
        neighbours = list(zip(odds, evens[1:], strict=False))
        steps.extend(neighbours)
        paired = len(neighbours)
        return [
            evens[0],
            *(wire for pair in neighbours for wire in pair),
            *odds[paired:],
            *evens[paired + 1 :],
        ]

    def sort(wires: list[int]) -> list[int]:
        half = len(wires) // 2
        return merge(sort(wires[:half]), sort(wires[half:]))[:k] if half else wires

    outputs = merge(list(range(ordered)), sort(list(range(ordered, ordered + fresh))))[:k]
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if not needed.isdisjoint(step):
            needed.update(step)
            kept.append(step)
    return kept[::-1], outputs


@functools.cache
def top_network(ordered: int, fresh: int, k: int) -> Network:
    """`top_exchanges` for values that cannot be assigned to."""
    steps, outputs = top_exchanges(ordered, fresh, k)
    inputs = ordered + fresh
    latest = list(range(inputs))  # the value that each wire carries
    numbered: list[tuple[int, int]] = []
    for i, j in steps:
        larger = inputs + 2 * len(numbered)
        numbered.append((latest[i], latest[j]))
        latest[i], latest[j] = larger, larger + 1
    return Network(tuple(numbered), tuple(latest[wire] for wire in outputs))


@functools.cache
def shift(count: int, by: int) -> Network:
    """Moves values towards the front; those at the back stay where they are."""
    return Network((), tuple(i + by if i + by < count else i for i in range(count)))
