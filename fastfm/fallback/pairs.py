"""Going between a list of pairs of fields and the flattened F x F square that they come from."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastfm.common.device_cache import index_tables

_WHOLE = {8: torch.int64, 16: torch.complex128}  # by bytes


class Pairs(NamedTuple):
    cells: Tensor  # [P]: i * F + j
    mirrored: Tensor  # [P]: j * F + i
    of_cell: Tensor  # [F * F]: the pair at a cell or at its mirror image; 0 on an unlisted diagonal
    transposed: Tensor  # [F * F]: each cell's mirror image


def _pair_numbers(fields: int, lower: bool, diagonal: bool) -> list[list[int]]:
    square = [(i, j) for i in range(fields) for j in range(fields)]
    pairs = [(i, j) for i, j in square if (diagonal if i == j else (j < i) == lower)]
    of_cell = [0] * len(square)
    for pair, (i, j) in enumerate(pairs):
        of_cell[i * fields + j] = of_cell[j * fields + i] = pair
    return [
        [i * fields + j for i, j in pairs],
        [j * fields + i for i, j in pairs],
        of_cell,
        [j * fields + i for i, j in square],
    ]


def pairs_of(fields: int, device: torch.device, lower: bool = False, diagonal: bool = False) -> Pairs:
    return Pairs(*index_tables(_pair_numbers, (int(fields), lower, diagonal), device))


def pick(tensor: Tensor, index: Tensor) -> Tensor:
    """`tensor.index_select(1, index)`. A CPU gathers single numbers faster, so a short row becomes one."""
    if tensor.is_cpu and tensor.is_contiguous() and not torch.compiler.is_compiling():
        if tensor.ndim == 2:
            return tensor.gather(1, index.expand(len(tensor), -1))
        whole = _WHOLE.get(tensor.shape[2] * tensor.itemsize)
        if whole and tensor.numel() and tensor.storage_offset() % tensor.shape[2] == 0:
            return pick(tensor.view(whole)[:, :, 0], index)[:, :, None].view(tensor.dtype)
    return tensor.index_select(1, index)


def symmetric(per_pair: Tensor, pairs: Pairs, fields: int, diagonal: bool = False) -> Tensor:
    """`[b, P, ...]` as `[b, F, F, ...]`: each pair's number plus its mirror image."""
    batch, count, *rest = per_pair.shape
    if not count:
        return per_pair.new_zeros(batch, fields, fields, *rest)
    square = pick(per_pair, pairs.of_cell)
    if diagonal:
        square[:, :: fields + 1].mul_(2)
    else:
        square[:, :: fields + 1].zero_()
    return square.view(batch, fields, fields, *rest)
