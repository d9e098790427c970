"""A parameter group whose settings reach a step that a CUDA graph replays."""

import warnings
from typing import Any

import torch
from torch import Tensor

from fastfm.common.device_cache import in_use
from fastfm.common.options import StepSettings


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def check_warmed_up(device: torch.device) -> None:
    """Call before making what must outlast the step: a graph would make it anew at each replay."""
    if is_capturing(device):
        raise RuntimeError("run one optimizer step before capturing a CUDA graph, so that its state exists")


class Group(dict[str, Any]):
    """A replay runs no Python, so each assignment, as schedulers make, is copied to the devices at once."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(options)
        self._copies: dict[torch.device, Tensor] = {}
        self._captured: tuple = ()  # the fixed options at the last capture
        self.numbers = self._read_numbers()

    def __reduce__(self) -> tuple:
        return Group, (dict(self),)

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def update(self, *others: Any, **options: Any) -> None:
        super().update(*others, **options)
        self.refresh()

    def refresh(self) -> None:
        before, self.numbers = self.numbers, self._read_numbers()
        for index, number in enumerate(self.numbers):
            if number != before[index]:
                for copy in self._copies.values():
                    copy[index].fill_(number)
        if self._captured and self._captured != self._fixed_options():
            self._captured = ()
            warnings.warn("a captured step follows changes of lr alone: capture it again", stacklevel=4)

    def settings(self, device: torch.device) -> Tensor:
        """The `StepSettings` in float64. Its first is the learning rate."""
        copy = self._copies.get(device)
        if copy is None:
            check_warmed_up(device)
            copy = self._copies[device] = torch.empty(len(self.numbers), dtype=torch.float64, device=device)
            for index, number in enumerate(self.numbers):
                copy[index].fill_(number)
        lr = self["lr"]
        if is_capturing(device):
            if isinstance(lr, Tensor) and lr.device != device:
                raise ValueError(f"in a CUDA graph lr must be a float or on {device}, got one on {lr.device}")
            self._captured = self._fixed_options()
            in_use(copy)
        if isinstance(lr, Tensor):  # schedulers change it in place
            copy[0].fill_(lr.reshape(()))
        return copy

    def dense_lr(self, device: torch.device) -> float | Tensor:
        """The learning rate in the form that torch's fused optimizers read."""
        lr = self["lr"]
        if device.type == "cuda":
            settings = self.settings(device)
            if isinstance(lr, Tensor) or is_capturing(device):
                return settings[0].float()
        return float(lr)

    def _read_numbers(self) -> StepSettings:
        decay, decoupled = float(self["weight_decay"]), self.get("decoupled_weight_decay")
        beta1, beta2 = map(float, self.get("betas", (0, 0)))
        return StepSettings(
            lr=torch.nan if isinstance(self["lr"], Tensor) else float(self["lr"]),
            sign=-1.0 if self["maximize"] else 1.0,
            coupled_decay=0.0 if decoupled else decay,
            decoupled_decay=decay if decoupled else 0.0,
            eps=float(self.get("eps", self.get("beta", 0))),
            lr_decay=float(self.get("lr_decay", 0)),
            beta1=beta1,
            beta2=beta2,
            l1=float(self.get("l1", 0)),
            l2=float(self.get("l2", 0)),
        )

    def _fixed_options(self) -> tuple:
        """What torch's dense kernels take by value."""
        return self.numbers[1:], *map(self.get, ("momentum", "dampening", "nesterov"))
