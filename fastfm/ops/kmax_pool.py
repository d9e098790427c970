"""k-max pooling, and CCPM's choice of k."""

import math

import torch
from torch import Tensor

from fastfm.common.checks import FLOATS, as_int, check_choice, describe
from fastfm.common.options import PoolOptions
from fastfm.common.torch_internals import is_exporting
from fastfm.dispatch.definition import Definition
from fastfm.dispatch.op import Op
from fastfm.lookups.lookup import Embeddings, Lookup

_ORDERED = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_selection(k: int, length: int, order: str) -> tuple[int, bool]:
    """`k`, and whether the order is by position."""
    check_choice("order", order, ("value", "position"))
    k = as_int("k", k, 1)
    if k > length:
        raise ValueError(f"k must be at most the column's length, {length}, got {k}")
    return k, order == "position"


def selection_outputs(
    shape: tuple[int, ...], length: int, dtype: torch.dtype, device: torch.device, saving: bool
) -> list[Tensor]:
    """The selected values and, for a backward pass, their positions in the fewest bytes."""
    position = torch.uint8 if length <= 2**8 else torch.int16 if length <= 2**15 else torch.int32
    return [torch.empty(*shape, dtype=each, device=device) for each in (dtype, position)[: 1 + saving]]


def select_plainly(x: Tensor, k: int, by_position: bool) -> Tensor:
    """`[outer, length, inner]` to `[outer, k, inner]`."""
    if is_exporting():  # ONNX has no stable sort, so there ties fall as `topk` has them
        positions = x.topk(k, 1).indices
        return x.gather(1, positions.topk(k, 1, largest=False).values if by_position else positions)
    keys = x.detach().mT.contiguous()  # sorting is faster along the last axis
    if x.is_floating_point() and not x.is_cpu:  # a GPU sorts by bits: make both zeros, and all NaNs, the same
        keys = torch.where(keys.isnan(), math.nan, keys + 0.0)
    positions = keys.sort(descending=True, stable=True).indices[..., :k]
    return x.gather(1, (positions.sort().values if by_position else positions.contiguous()).mT)


def _allocate(x: Tensor, options: PoolOptions, dtype: torch.dtype, saving: bool) -> list[Tensor]:
    outer, length, inner = x.shape
    return selection_outputs((outer, options.k, inner), length, dtype, x.device, saving)


_OP = Op(
    Definition(
        "kmax_pool",
        ("x",),
        PoolOptions,
        lambda x, options: select_plainly(x, *options),
        _allocate,
        temporary=lambda x, _: x.shape[1:].numel(),
    )
)


def kmax_pool(x: Embeddings, k: int, dim: int, *, order: str = "value") -> Tensor:
    """Keep the `k` largest values along the axis `dim`.

    The lower position wins a tie, 0.0 and -0.0 are equal, and every NaN counts as largest.

    Args:
        x: a tensor of any shape, of floats, signed integers or uint8; or a lookup.
        order: "value" puts the largest first, and "position" keeps the order that they had in `x`.

    Returns:
        The values, shaped like `x` but with size `k` along `dim`.

    Example:
        >>> x = torch.tensor([[3., 1., 5., 4.]])
        >>> fastfm.kmax_pool(x, 3, dim=1)
        tensor([[5., 4., 3.]])
        >>> fastfm.kmax_pool(x, 3, dim=1, order="position")
        tensor([[3., 5., 4.]])
    """
    if isinstance(x, Lookup):
        x = x.dense()
    if not isinstance(x, Tensor) or x.dtype not in _ORDERED:
        raise TypeError(f"x must be a tensor of floats, signed integers or uint8, got {describe(x)}")
    dim = as_int("dim", dim)
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim must be an axis of x, which has shape {list(x.shape)}, got {dim}")
    shape, dim = x.shape, dim % x.ndim
    before, length, after = shape[:dim], shape[dim], shape[dim + 1 :]
    options = PoolOptions(*check_selection(k, length, order))
    if len(before) == len(after) == 1:
        return _OP((x,), options, x.dtype)
    columns = x.reshape(math.prod(before), length, math.prod(after))
    return _OP((columns,), options, x.dtype).view(*before, options.k, *after)


def kmax_schedule(num_fields: int, num_layers: int, last: int = 3, minimum: int = 1) -> tuple[int, ...]:
    """How many values each layer of a CCPM keeps, by the paper's formula.

    Layer i of l, counted from 1, keeps `int((1 - (i / l) ** (l - i)) * num_fields)`, and the last keeps
    `last`. Each k is raised to `minimum`, and then cut to the k before it and to `num_fields`.

    Returns:
        A tuple with a k for each layer.

    Example:
        >>> fastfm.kmax_schedule(39, 2)  # half of 39, then `last`
        (19, 3)
    """
    k = fields = as_int("num_fields", num_fields, 1)
    layers = as_int("num_layers", num_layers, 1)
    last, minimum = as_int("last", last, 1), as_int("minimum", minimum, 1)
    schedule = []
    for i in range(1, layers + 1):
        wanted = last if i == layers else int((1 - (i / layers) ** (layers - i)) * fields)
        k = min(k, max(minimum, wanted))
        schedule.append(k)
    return tuple(schedule)
