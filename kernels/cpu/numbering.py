"""Numbering the distinct rows of a batch in ascending order, with no sort and no hash.

A bitmap marks the rows, and a row's number is the count of marks before it. Where the table dwarfs the batch,
the words of that bitmap are numbered first in the same way, so that time and memory follow the batch.
"""

import torch
from torch import Tensor

from fastfm.kernels.cpu.compiling import outlined
from fastfm.kernels.cpu.launch import Kernel
from fastfm.kernels.cpu.vectors import count_bits
from fastfm.kernels.cpu.workspace import Integers, Thread, new_integers

_WORDS_PER_KEY = 4  # up to here, sweeping the bitmap is cheaper than another level


@outlined
def _mark(thread: Thread, keys: Integers, count: int, words: int, shift: int, names: Integers) -> tuple:
    """Replace the bits of each key above `shift` by their number, and put in `names` what those stand for.

    On entry `names` does that for the bits above `shift + 6`. Returns the new names, and how many there are.
    """
    marks = new_integers(thread, 2 * words)  # each word, then the count of marks before it
    for at in range(count):
        key = keys[at] >> shift
        if key >= 0:
            marks[2 * (key >> 6)] |= 1 << (key & 63)
    found, distinct = new_integers(thread, min(count, 64 * words)), 0
    for word in range(words):
        bits, marks[2 * word + 1] = marks[2 * word], distinct
        while bits != 0:
            found[distinct] = (names[word] << 6) + count_bits((bits - 1) & ~bits)
            bits, distinct = bits & (bits - 1), distinct + 1
    for at in range(count):
        key = keys[at] >> shift
        if key >= 0:
            word = 2 * (key >> 6)
            number = marks[word + 1] + count_bits(marks[word] & ~(-1 << (key & 63)))
            keys[at] = (number << shift) | (keys[at] & ~(-1 << shift)) if shift else number
    return found, distinct


@Kernel
def number_rows(thread: Thread, keys: Integers, count: int, span: int, distinct: Integers) -> None:
    shift = thread.part  # 0, as an int64
    while span >> (shift + 6) > _WORDS_PER_KEY * count:
        shift += 6
    words = (span >> (shift + 6)) + 1
    names = new_integers(thread, words)
    for word in range(words):
        names[word] = word
    while shift >= 0:
        names, words = _mark(thread, keys, count, words, shift, names)
        shift -= 6
    distinct[count] = words
    for at in range(words):
        distinct[at] = names[at]


def number_rows_(keys: Tensor, span: int) -> Tensor:
    """Replace each of the int64 `keys`, all below `span`, by its place in the result: the distinct ones.

    Negative keys stay as they are.
    """
    count = keys.numel()
    distinct = keys.new_empty(count + 1)
    number_rows(1, torch.float32, keys=keys, count=count, span=span, distinct=distinct)
    return distinct[: int(distinct[count])].clone()
