"""Every private name of torch that fastfm uses. Check this file when the supported versions change."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

_TRACING_MODES = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_jit_tracing = torch._C._is_tracing
count_dispatch_modes = torch._C._len_torch_dispatch_stack
# torch.compiler.disable, without importing the compiler until the function is called.
never_compiled = torch._disable_dynamo


def is_exporting() -> bool:
    """torch 2.11 makes its public `is_exporting()` true inside torch.compile as well."""
    return torch.compiler._is_exporting_flag


def is_transforming() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_tracing_with_modes() -> bool:
    """Whether a fake mode or `make_fx` is at work."""
    return any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)


def hides_its_memory(tensor: Tensor) -> bool:
    """True for wrappers, such as a collective's pending result, and for a batch of gradients."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return is_wrapper or torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_lazy_zero(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def add_to_each(tensors: Sequence[Tensor], numbers: Sequence[int]) -> None:
    """In place, in a few launches that carry the numbers as their arguments."""
    torch._foreach_add_(tuple(tensors), numbers)


def direct_apply(function: Any) -> Callable[..., Any]:
    """An autograd Function's `apply`, without the Python wrapper that serves torch.func alone."""
    return super(torch.autograd.Function, function).apply


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor, coalesced or not."""
    return tensor._indices(), tensor._values()


def current_gpu() -> int:
    return torch._C._cuda_getDevice()


def current_stream(gpu: int) -> int:
    return torch._C._cuda_getCurrentRawStream(gpu)


def children_of(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this keeps a child that has two names."""
    return module._modules


def weight_of(module: Any) -> Tensor:
    """`module.weight`, several times faster."""
    weight = module._parameters.get("weight")
    return module.weight if weight is None else weight


def version_of(tensor: Tensor) -> int:
    """Counts changes in place. Tensors made in inference mode keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def has_own_hooks(module: nn.Module) -> bool:
    """Or a `forward` set on the instance."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling `module` does more than run its class's `forward`."""
    return has_own_hooks(module) or bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def running_ddp_model() -> Any:
    """The `DistributedDataParallel` whose forward pass this is, if any."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


def register_on_reducer(model: Any, hook: Callable[..., Any]) -> None:
    """`model.register_comm_hook`, which would also keep the process group where pickling fails on it."""
    torch.distributed._register_comm_hook(model.reducer, model.process_group, hook)
