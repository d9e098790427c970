"""The layers of CCPM."""

from collections.abc import Sequence, Sized
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fastfm.common.checks import as_int, check_choice
from fastfm.lookups.lookup import Embeddings
from fastfm.nn.scripting import Unscriptable
from fastfm.ops.conv_topk import ACTIVATIONS, conv_padding, conv_topk
from fastfm.ops.kmax_pool import check_selection, kmax_pool, kmax_schedule


class Conv2dSame(Unscriptable, nn.Conv2d):
    """`nn.Conv2d` with TensorFlow's "same" padding, at any kernel size, stride and dilation.

    It takes `nn.Conv2d`'s arguments except `padding`, and maps `[B, C_in, H, W]` to
    `[B, C_out, ceil(H / stride), ceil(W / stride)]`. An odd row or column of padding goes last.

    Example:
        >>> conv = fastfm.nn.Conv2dSame(1, 4, kernel_size=(4, 1), stride=(2, 1))
        >>> conv(torch.randn(8, 1, 7, 16)).shape
        torch.Size([8, 4, 4, 16])
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("padding") == "same":  # nn.Conv2d refuses this with a stride
            del kwargs["padding"]
        super().__init__(*args, **kwargs)
        if self.padding not in ((0, 0), "same"):
            raise ValueError(f"padding is Conv2dSame's to choose: leave it out, got {self.padding!r}")

    def forward(self, input: Tensor) -> Tensor:
        (top, bottom, _), (left, right, _) = (
            conv_padding(
                input.shape[axis], self.kernel_size[axis], "same", self.stride[axis], self.dilation[axis]
            )
            for axis in (-2, -1)
        )
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        padded = F.pad(input, (left, right, top, bottom), mode)
        return F.conv2d(padded, self.weight, self.bias, self.stride, 0, self.dilation, self.groups)


class KMaxPooling(Unscriptable):
    """`fastfm.kmax_pool` as a module: the result is shaped like the input, with size `k` along `dim`.

    Example:
        >>> fastfm.nn.KMaxPooling(2, dim=1)(torch.tensor([[3., 1., 5., 4.]]))
        tensor([[5., 4.]])
    """

    def __init__(self, k: int, dim: int, *, order: str = "value") -> None:
        super().__init__()
        self.k, self.dim, self.order = k, dim, order

    def forward(self, x: Embeddings) -> Tensor:
        return kmax_pool(x, self.k, self.dim, order=self.order)

    def extra_repr(self) -> str:
        return f"k={self.k}, dim={self.dim}, order={self.order!r}"


class ConvTopK(Unscriptable):
    """`fastfm.conv_topk`, with the `weight` and `bias` of an `nn.Conv2d` of kernel size (height, 1).

    It maps `[B, in_channels, H, D]` to `[B, out_channels, k, D]`. With one input channel it also takes
    `[B, F, D]` embeddings or a lookup. The options are those of `fastfm.conv_topk`.

    Example:
        >>> layer = fastfm.nn.ConvTopK(1, 4, height=3, k=5, activation="tanh")
        >>> layer(torch.randn(8, 10, 16)).shape
        torch.Size([8, 4, 5, 16])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        height: int,
        k: int,
        *,
        activation: str | None = None,
        padding: str | int = "same",
        stride: int = 1,
        dilation: int = 1,
        order: str = "value",
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        check_choice("activation", activation, ACTIVATIONS)
        height, stride = as_int("height", height, 1), as_int("stride", stride, 1)
        conv_padding(0, height, padding, stride, as_int("dilation", dilation, 1))
        check_selection(k, k, order)  # the column's length is not known yet
        conv = nn.Conv2d(in_channels, out_channels, (height, 1), bias=bias, device=device, dtype=dtype)
        self.weight, self.bias = conv.weight, conv.bias
        self.options: dict[str, Any] = dict(
            k=k, activation=activation, padding=padding, stride=stride, dilation=dilation, order=order
        )

    def reset_parameters(self) -> None:
        nn.Conv2d.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, x: Embeddings) -> Tensor:
        return conv_topk(x, self.weight, self.bias, **self.options)

    def extra_repr(self) -> str:
        filters, channels, height, _ = self.weight.shape
        options = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        return f"{channels}, {filters}, height={height}, {options}"


class CCPMStack(Unscriptable):
    """CCPM's `ConvTopK` layers in a row: `[B, F, D]` or a lookup to `[B, channels[-1], k[-1], D]`.

    Args:
        num_fields: F.
        channels, heights: each layer's output channels, and the fields that its filters span.
        k: the values that each layer keeps. It defaults to `kmax_schedule(num_fields, len(channels))`.
        activation, padding, order: as in `fastfm.conv_topk`, for every layer.

    Example:
        >>> stack = fastfm.nn.CCPMStack(10, channels=(4, 2), heights=(6, 5))
        >>> stack.k
        (5, 3)
        >>> stack(torch.randn(8, 10, 16)).shape
        torch.Size([8, 2, 3, 16])
    """

    def __init__(
        self,
        num_fields: int,
        channels: Sequence[int],
        heights: Sequence[int],
        *,
        k: Sequence[int] | None = None,
        activation: str | None = "tanh",
        padding: str | int = "same",
        order: str = "value",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        for name, given in (("channels", channels), ("heights", heights), ("k", () if k is None else k)):
            if not isinstance(given, Sized):
                raise TypeError(f"{name} must be a sequence with one entry per layer, got {given!r}")
        self.num_fields, self.channels = num_fields, tuple(channels)
        self.k = kmax_schedule(num_fields, len(channels)) if k is None else tuple(k)
        if not len(channels) == len(heights) == len(self.k):
            raise ValueError(
                "channels, heights and k must have one entry per layer, "
                f"got {len(channels)}, {len(heights)} and {len(self.k)}"
            )
        self.layers = nn.ModuleList()
        size, before = num_fields, 1
        for filters, height, keep in zip(channels, heights, self.k, strict=True):
            check_selection(keep, conv_padding(size, height, padding, 1, 1)[2], order)
            self.layers.append(
                ConvTopK(
                    before,
                    filters,
                    height,
                    keep,
                    activation=activation,
                    padding=padding,
                    order=order,
                    device=device,
                    dtype=dtype,
                )
            )
            size, before = keep, filters

    def forward(self, x: Embeddings) -> Tensor:
        if x.shape[-2] != self.num_fields:
            raise ValueError(f"x must have {self.num_fields} fields, got shape {list(x.shape)}")
        hidden: Any = x
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden
