"""CCPM's layers, which DeepCTR-Torch and FuxiCTR both keep in an `nn.Sequential`.

FuxiCTR's class around it is a file that users copy and edit, so the match is on the layers alone.
"""

from typing import Any

from torch import Tensor, nn

from fastfm.common.torch_internals import is_intercepted
from fastfm.integrations.rules import can_bypass, is_plain, replaces, rules_for
from fastfm.ops.conv_topk import conv_topk

DEEPCTR_POOL = "deepctr_torch.layers.sequence.KMaxPooling"
FUXICTR_POOL = "fuxictr.pytorch.layers.pooling.KMaxPooling"


def _activation(layer: Any) -> str | None:
    name = "tanh" if type(layer) is nn.Tanh else "relu" if type(layer) is nn.ReLU else None
    return None if name is None or is_intercepted(layer) else name


def _padding(pad: Any, conv: Any) -> str | int | None:
    """`conv_topk`'s padding for `conv` after the optional `pad`; None if it cannot do their work."""
    same = is_plain(conv, "deepctr_torch.layers.core.Conv2dSame")
    if not (same or is_plain(conv, "torch.nn.modules.conv.Conv2d")) or conv.padding != (0, 0):
        return None
    if (conv.kernel_size[1], conv.stride[1], conv.groups) != (1, 1, 1):
        return None
    if pad is None:
        return "same" if same else 0
    left, right, top, bottom = pad.padding
    return top if not same and left == right == 0 and top == bottom >= 0 else None


def _stage(layers: list[Any], start: int) -> tuple[int, Any, dict[str, Any]] | None:
    """Match [pad,] conv, [activation,] k-max[, activation]: its end, its conv and `conv_topk`'s options."""
    pad = layers[start] if is_plain(layers[start], "torch.nn.modules.padding.ZeroPad2d") else None
    at = start + (pad is not None)
    ahead: list[Any] = [*layers[at : at + 3], None, None, None]
    conv, second, third = ahead[:3]
    padding = _padding(pad, conv)
    if padding is None:
        return None
    before = _activation(second)
    pool = second if before is None else third
    if can_bypass(pool, DEEPCTR_POOL):
        axis, order = pool.axis, "value"
    elif can_bypass(pool, FUXICTR_POOL) and before is None:  # ties at relu's zero would change the order
        axis, order = pool.dim, "position"
    else:
        return None
    if axis not in (2, -2):
        return None
    activation = before or _activation(third)
    options = dict(k=pool.k, order=order, activation=activation, padding=padding)
    options.update(stride=conv.stride[0], dilation=conv.dilation[0])
    return at + 2 + (activation is not None), conv, options


def _concerns(sequence: nn.Sequential) -> bool:
    owners = {rule.owner for layer in sequence if layer is not None for rule in rules_for(type(layer))}
    return bool(owners & {DEEPCTR_POOL, FUXICTR_POOL}) and any(isinstance(x, nn.Conv2d) for x in sequence)


def _remarks(sequence: nn.Sequential) -> list[str]:
    layers = list(sequence)
    stages = [_stage(layers, start) for start in range(len(layers))]
    matched = [stage[1] for stage in stages if stage is not None]
    return [
        f"layer {at} is not a plain convolution along the fields that leads to a k-max layer, without hooks"
        for at, layer in enumerate(layers)
        if isinstance(layer, nn.Conv2d) and layer not in matched
    ]


def _obstacle(sequence: nn.Sequential) -> str | None:
    layers = list(sequence)
    if any(_stage(layers, start) is not None for start in range(len(layers))):
        return None
    return "it has no plain convolution along the fields that leads to a k-max layer, without hooks"


@replaces(
    "torch.nn.modules.container.Sequential",
    "conv_topk",
    concerns=_concerns,
    obstacle=_obstacle,
    remarks=_remarks,
)
def _sequential(sequence: nn.Sequential, input: Tensor) -> Tensor:
    layers, at, x = list(sequence), 0, input
    while at < len(layers):
        stage = _stage(layers, at)
        if stage is None or x.ndim != 4:
            x, at = layers[at](x), at + 1
        else:
            at, conv, options = stage
            x = conv_topk(x, conv.weight, conv.bias, **options)
    return x
