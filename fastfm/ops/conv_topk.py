"""CCPM's layer: convolve along the fields, keep the k largest, activate."""

import operator

import torch
from torch import Tensor

from fastfm.common.checks import as_int, autocast_dtype, check_choice, check_companion, check_float_tensor
from fastfm.common.options import ConvOptions
from fastfm.dispatch.definition import Definition
from fastfm.dispatch.op import Op
from fastfm.kernels.convolution import convolve
from fastfm.lookups.arguments import check_embeddings
from fastfm.lookups.lookup import Embeddings, Lookup
from fastfm.ops.kmax_pool import check_selection, select_plainly, selection_outputs

ACTIVATIONS = (None, "relu", "tanh")


def conv_padding(
    size: int, height: int, padding: str | int, stride: int, dilation: int
) -> tuple[int, int, int]:
    """The rows of zeros above and below a column of `size`, and the length of its convolution."""
    span = (height - 1) * dilation + 1
    if padding == "same":
        total = max((-(-size // stride) - 1) * stride + span - size, 0)
        top, bottom = total // 2, total - total // 2
    elif isinstance(padding, str):
        check_choice("padding", padding, ("same", "valid", "full"))
        top = bottom = span - 1 if padding == "full" else 0
    else:
        top = bottom = as_int("padding", padding, 0)
    return top, bottom, max((size + top + bottom - span) // stride + 1, 0)


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, options: ConvOptions) -> Tensor:
    if not x.shape[-1]:  # conv2d refuses an image without columns
        return _plain(torch.nn.functional.pad(x, (0, 1)), weight, bias, options)[..., :0]
    sums = convolve(x[:, None] if x.ndim == 3 else x, weight, None, options)
    if bias is not None:  # the convolution would sum its gradient less accurately
        sums = sums + bias[:, None, None]
    selected = select_plainly(sums.flatten(0, 1), options.k, options.by_position).unflatten(0, sums.shape[:2])
    return selected if options.activation is None else getattr(torch, options.activation)(selected)


def _allocate(
    x: Embeddings,
    weight: Tensor,
    bias: Tensor | None,
    options: ConvOptions,
    dtype: torch.dtype,
    saving: bool,
) -> list[Tensor]:
    batch, *_, dim = x.shape
    shape = (batch, weight.shape[0], options.k, dim)
    return selection_outputs(shape, options.length, dtype, weight.device, saving)


_OP = Op(
    Definition(
        "conv_topk",
        ("x", "weight", "bias"),
        ConvOptions,
        _plain,
        _allocate,
        weights=("weight", "bias"),
        temporary=lambda x, weight, bias, options: 3 * len(weight) * options.length * x.shape[-1],  # sorted
        rereads_result=lambda options: options.activation is not None,
    )
)


def conv_topk(
    x: Embeddings,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    k: int,
    activation: str | None = None,
    padding: str | int = "same",
    stride: int = 1,
    dilation: int = 1,
    order: str = "value",
) -> Tensor:
    """CCPM's layer: convolve along the fields, keep the `k` largest results, and activate them.

    The embeddings are an image with a row for each field and D columns. Each column is convolved and
    selected from on its own.

    Args:
        x: `[B, F, D]` embeddings or a lookup, as one channel; or `[B, C_in, H, D]`.
        weight, bias: `nn.Conv2d`'s, `[C_out, C_in, height, 1]` and `[C_out]`.
        k: how many values to keep, at most the length of the convolved column.
        activation: None, "relu" or "tanh", applied to the selected values.
        padding: "same" (an odd row of zeros goes below), "valid" (none), "full" (every overlap of filter
            and column counts), or the number of rows of zeros on each side.
        stride, dilation: along the fields, as in `nn.Conv2d`.
        order: as in `kmax_pool`, whose rules for ties, zeros and NaN hold here too.

    Returns:
        `[B, C_out, k, D]`.

    Example:
        >>> x = torch.tensor([1., 4., 2., 7.]).view(1, 4, 1)
        >>> weight = torch.ones(1, 1, 2, 1)  # adds neighbours, which gives 5, 6 and 9
        >>> fastfm.conv_topk(x, weight, k=2, padding="valid").tolist()
        [[[[9.0], [6.0]]]]
    """
    shape = check_embeddings(
        x, (3,) if isinstance(x, Lookup) else (3, 4), "[B, F, D] or a [B, C_in, H, D] tensor"
    )
    channels = shape[1] if len(shape) == 4 else 1
    check_float_tensor("weight", weight)
    if weight.ndim != 4 or 0 in weight.shape:
        raise ValueError(f"weight must be [C_out, {channels}, height, 1], got shape {list(weight.shape)}")
    filters, _, height, _ = weight.shape
    check_companion("weight", weight, (filters, channels, height, 1), x.dtype)
    if bias is not None:
        check_companion("bias", bias, (filters,), x.dtype)
    check_choice("activation", activation, ACTIVATIONS)
    stride, dilation = as_int("stride", stride, 1), as_int("dilation", dilation, 1)
    top, _, length = conv_padding(
        operator.index(shape[-2]), operator.index(height), padding, stride, dilation
    )
    options = ConvOptions(*check_selection(k, length, order), activation, top, length, stride, dilation)
    return _OP((x, weight, bias), options, autocast_dtype(weight.device, x.dtype))
