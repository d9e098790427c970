"""Noticing that a model's weights have changed."""

import functools
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakTensorKeyDictionary

from fastfm.common.torch_internals import version_of

# By watched weight. torch's fused optimizers write without raising a tensor's version.
_fused_steps = WeakTensorKeyDictionary()


def versions_of(model: nn.Module) -> list[tuple]:
    """A value that differs once a weight is replaced, written in place, or stepped by an optimizer."""
    _watch_optimizers()
    return [
        (each.data_ptr(), version_of(each), _fused_steps.setdefault(each, 0)) for each in model.parameters()
    ]


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_count_step)


def _count_step(optimizer: Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for weight in group["params"] if group.get("fused") else ():
            if weight in _fused_steps:
                _fused_steps[weight] += 1
