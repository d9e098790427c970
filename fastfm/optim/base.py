"""What the optimizers share: state, and sending each gradient to the code that applies it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fastfm.common.checks import check_float_tensor, sum_dtype
from fastfm.common.options import StepSettings
from fastfm.optim.gradients import check_shapes, check_sparse, entries, row_code_for
from fastfm.optim.group import Group, check_warmed_up
from fastfm.optim.plain import round_stochastically

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
State = dict[str, Tensor]

_NOT_NEGATIVE = ("lr", "weight_decay", "momentum", "eps", "lr_decay", "initial_accumulator_value", "l1", "l2")
# `step` is float32 because torch's fused kernels read it so. It stops at 2^24, so a count of its own,
# `roundings`, seeds the rounding of bfloat16 parameters.
_COUNTERS = {"step": torch.float32, "roundings": torch.int64}


class Dense(NamedTuple):
    """Contiguous float32 or float64 tensors on one device, as torch's functional optimizers take them."""

    params: list[Tensor]
    grads: list[Tensor]
    moments: list[list[Tensor]]  # by kind, then by parameter
    steps: list[Tensor]
    lr: Any  # a float, or a tensor on the device
    fused: bool | None


@dataclass
class _Saved:
    """Hides a parameter's state from `load_state_dict`, which would cast it to the parameter's dtype."""

    state: dict[str, Any]


class Optimizer(torch.optim.Optimizer):
    """A subclass names its rule for sparse gradients, its moments, and torch's code for dense gradients."""

    rule: ClassVar[str]
    telltale: ClassVar[str]  # an option that the other rules lack

    def _moments(self, group: Group) -> tuple[str, ...]:
        raise NotImplementedError

    def _new_moment(self, group: Group, param: Tensor, sparse: bool) -> Tensor:
        return torch.zeros_like(param, dtype=sum_dtype(param.dtype), memory_format=torch.contiguous_format)

    def _step_dense(self, group: Group, dense: Dense) -> None:
        raise NotImplementedError

    def _check_options(self, group: dict[str, Any]) -> None:
        if isinstance(group["lr"], Tensor) and group["lr"].numel() != 1:
            raise ValueError(f"lr must be one number, got shape {list(group['lr'].shape)}")
        for name in _NOT_NEGATIVE:
            if name in self.defaults and not group[name] >= 0:
                raise ValueError(f"{name} must be at least 0, got {group[name]}")

    def _check_sparse(self, group: Group, param: Tensor, grad: Tensor) -> None:
        check_sparse(param, grad)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        options = self.param_groups.pop()
        for param in options["params"]:
            if param.requires_grad:
                check_float_tensor("each parameter", param)
        self.param_groups.append(self._group(options))

    def _group(self, options: dict[str, Any]) -> Group:
        options = self.defaults | options
        self._check_options(options)
        return Group(options)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own `state_dict`, or that of torch's optimizer of the same rule."""

        def hide(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            if any(self.telltale not in group for group in saved["param_groups"]):
                raise ValueError(
                    f"this state_dict is from another optimizer than {type(self).__name__}: "
                    f"its parameter groups have no {self.telltale}"
                )
            return saved | {"state": {key: _Saved(state) for key, state in saved["state"].items()}}

        with self.register_load_state_dict_pre_hook(hide):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.defaults = state.get("defaults") or self.defaults
        groups = [self._group(group) for group in state["param_groups"]]
        for param, saved in state["state"].items():
            if isinstance(saved, _Saved):
                state["state"][param] = {
                    name: _restored(name, value, param)
                    for name, value in saved.state.items()
                    if value is not None
                }
        super().__setstate__(state | {"param_groups": groups})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            if torch.compiler.is_compiling():  # sparse tensors cannot be traced
                torch.compiler.disable(self._step)()
            else:
                self._step()
        return loss

    def _step(self) -> None:
        # Sorted first, so that an error leaves every parameter as it was.
        by_row, batches = [], []
        for index, group in enumerate(self.param_groups):
            if not isinstance(group, Group):  # put there by hand
                group = self.param_groups[index] = self._group(group)
            group.refresh()
            names = self._moments(group)
            by_device: dict[torch.device, list[Tensor]] = {}
            for param in group["params"]:
                grad = param.grad
                if grad is None:
                    continue
                sparse = grad.layout != torch.strided
                if sparse:
                    self._check_sparse(group, param, grad)
                state = self._state_of(group, param, names, sparse)
                if sparse:
                    check_shapes(param, grad, [state[name] for name in names])
                    by_row.append((group, param, grad, state, names))
                elif names and state[names[0]].shape != param.shape:
                    raise ValueError(
                        f"a table with row-wise state needs sparse gradients, got a dense one of shape "
                        f"{list(grad.shape)}: use weight_decay, not a loss term on the whole table"
                    )
                else:
                    by_device.setdefault(param.device, []).append(param)
            batches += [(group, device, params, names) for device, params in by_device.items()]
        self._update_rows(by_row)
        for batch in batches:
            self._update_dense(*batch)
        # Kernels write behind autograd's back, torch's fused ones too; a later backward must notice.
        increment_version([table[1] for table in by_row] + [param for batch in batches for param in batch[2]])

    def _state_of(self, group: Group, param: Tensor, names: tuple[str, ...], sparse: bool) -> State:
        state = self.state[param]
        for name in (*names, "step", "roundings") if param.dtype == torch.bfloat16 else (*names, "step"):
            if name not in state:
                check_warmed_up(param.device)
                if name in _COUNTERS:
                    state[name] = torch.zeros((), dtype=_COUNTERS[name], device=param.device)
                else:
                    state[name] = self._new_moment(group, param, sparse)
        return state

    def row_state(self, param: Tensor) -> tuple[Tensor, list[Tensor], Tensor, StepSettings]:
        """For compiled code that steps by itself: a parameter's data, moments, step count and settings."""
        group: Any = next(
            group for group in self.param_groups if any(each is param for each in group["params"])
        )
        names = self._moments(group)
        state = self._state_of(group, param, names, True)
        return param.detach(), [state[name] for name in names], state["step"], group.numbers

    def _update_rows(self, tables: list[tuple[Group, Tensor, Tensor, State, tuple[str, ...]]]) -> None:
        by_code: dict[ModuleType, list[tuple]] = {}
        for group, param, grad, state, names in tables:
            rows, values, table, *moments = entries(grad, param, *[state[name] for name in names])
            roundings = state["roundings"].add_(1) if param.dtype == torch.bfloat16 else None
            rule = "rowwise" if moments and moments[0].shape != table.shape else self.rule
            by_code.setdefault(row_code_for(param), []).append(
                (rule, table, rows, values, moments, state["step"], roundings, group.settings)
            )
        for code, updates in by_code.items():
            if hasattr(code, "update_all"):  # a GPU's, where tables can share launches
                code.update_all(updates)
            else:
                for arguments in updates:
                    code.update(*arguments)

    def _update_dense(
        self, group: Group, device: torch.device, params: list[Tensor], names: tuple[str, ...]
    ) -> None:
        fused = device.type in ("cpu", "cuda") or None
        lr = group.dense_lr(device)
        in_place: list[Tensor] = []
        staged: list[Tensor] = []
        for param in params:
            # torch's fused kernels want one dtype and one layout throughout.
            plain = param.dtype.itemsize >= 4 and param.is_contiguous()
            (in_place if plain else staged).append(param)

        def apply(params: list[Tensor], targets: list[Tensor]) -> None:
            states = [self.state[param] for param in params]
            grads = [_wide(param.grad) for param in params]
            moments = [[_local(state[name]) for state in states] for name in names]
            self._step_dense(
                group, Dense(targets, grads, moments, [state["step"] for state in states], lr, fused)
            )

        if in_place:
            apply(in_place, [_local(param) for param in in_place])
        if staged:
            copies = [_wide(param) for param in staged]
            apply(staged, copies)
            for param, copy in zip(staged, copies, strict=True):
                if param.dtype == torch.bfloat16:
                    places = torch.arange(copy.numel(), device=device).view(copy.shape)
                    copy = round_stochastically(copy, places, self.state[param]["roundings"].add_(1))
                _local(param).copy_(copy)


def _local(tensor: Any) -> Tensor:
    """This process's shard of a tensor that FSDP has split; every rule is elementwise."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _wide(tensor: Any) -> Tensor:
    local = _local(tensor)
    return (local if local.dtype.itemsize >= 4 else local.float()).contiguous()


def _restored(name: str, value: Any, param: Tensor) -> Tensor:
    if name in _COUNTERS:
        return torch.as_tensor(value).to(param.device, _COUNTERS[name], copy=True)
    if value.shape not in (param.shape, param.shape[:1] if name == "sum" else None):
        raise ValueError(
            f"saved {name} must have its parameter's shape, {list(param.shape)}, got {list(value.shape)}"
        )
    return value.to(param.device, sum_dtype(param.dtype), copy=True, memory_format=torch.contiguous_format)
