"""Exact top-k: the lower position wins a tie, the two zeros are equal, and every NaN is largest."""

import math

import torch
from torch import Tensor

from fastfm.fallback.packed_sort import select_packed


def top_values(x: Tensor, k: int, by_position: bool, dim: int) -> Tensor:
    """The selection for export. ONNX has no stable sort, so ties fall as `topk` has them."""
    values, positions = x.topk(k, dim)
    return x.gather(dim, positions.topk(k, dim, largest=False).values) if by_position else values


def select(x: Tensor, values: Tensor, positions: Tensor | None, by_position: bool) -> None:
    """Fill `values` and `positions`, `[..., k, D]`, from the columns of `x`, `[..., length, D]`."""
    if x.is_cpu and x.dtype in (torch.float32, torch.float16, torch.bfloat16):
        wide = values if values.dtype == torch.float32 else torch.empty_like(values, dtype=torch.float32)
        select_packed(x.float().mT, wide.mT, None if positions is None else positions.mT, by_position)
        values.copy_(wide)
        return
    # On a GPU, sort orders floats by their bits: make both zeros, and all NaNs, the same.
    keys = torch.where(x.isnan(), math.nan, x + 0.0) if x.is_floating_point() else x
    chosen = keys.sort(dim=-2, descending=True, stable=True).indices[..., : values.shape[-2], :]
    if by_position:
        chosen = chosen.sort(-2).values
    values.copy_(x.gather(-2, chosen))
    if positions is not None:
        positions.copy_(chosen)


def unselect(grad: Tensor, positions: Tensor, zeros: Tensor) -> Tensor:
    """Put each selected value's gradient at its position in `zeros`, `[..., length, D]`."""
    return zeros.scatter_(-2, positions.long(), grad)
