"""The backends, and which of them runs a call. No other module knows their names."""

import importlib
import importlib.util
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastfm.common.checks import check_choice


@dataclass(eq=False)
class Backend:
    """Compiled kernels: a package with a module for each op, and one named `optim`.

    A module may have `declines(*arguments)`, which returns why it cannot run a call, or None.
    One that takes GPU tensors has `launch.problem_with(gpu)`, which does the same for a whole GPU.
    """

    name: str  # also that of the library that it needs
    package: str
    is_default_for: Callable[[Tensor], bool]
    takes: Callable[[Tensor], bool]  # when it is forced
    checks_ids: Callable[[Tensor], bool]  # whether the kernels do, on that tensor's device
    has_whole_step: bool = False  # whether a module named `step` trains an FM in one call
    replays: bool = False  # whether a training step can be captured in a CUDA graph
    leaves_to_torch: tuple[str, ...] = ()  # ops whose plain form is its way to run them, even when forced
    problem: str | None = field(init=False)  # why it cannot run at all
    modules: dict[str, ModuleType] = field(default_factory=dict)
    gpu_problems: dict[int, str | None] = field(default_factory=lambda: {-1: None})  # by `get_device()`

    def __post_init__(self) -> None:
        installed = importlib.util.find_spec(self.name) is not None
        self.problem = None if installed else f"{self.name.title()} is not installed"

    def _load(self, module: str) -> bool:
        """The library is imported on first use."""
        if self.problem is None:
            try:
                self.modules[module] = importlib.import_module(f"{self.package}.{module}")
            except ImportError as error:
                self.problem = f"{self.name.title()} is installed but does not load: {error}"
                _report(self.problem)
        return self.problem is None

    def problem_on(self, tensor: Tensor) -> str | None:
        """Why this can run nothing on `tensor`'s device. Each GPU is tried once."""
        gpu = tensor.get_device()
        if gpu not in self.gpu_problems and self._load("launch"):
            problem = self.gpu_problems[gpu] = self.modules["launch"].problem_with(gpu)
            if problem is not None:
                _report(problem)
        return self.problem or self.gpu_problems[gpu]

    def declines(self, op: str, tensor: Tensor, arguments: tuple) -> str | None:
        """Why this cannot run a call on `tensor`'s device."""
        if op not in self.modules:
            self._load(op)
        if problem := self.problem_on(tensor):
            return problem
        test = vars(self.modules[op]).get("declines")
        return None if test is None else test(*arguments)


def _report(problem: str) -> None:
    if _forced is None:  # a forced backend raises instead
        warnings.warn(f"fastfm runs on plain PyTorch, which is slower, because {problem}", stacklevel=2)


PLAIN = "torch"  # each op's plain PyTorch form, which declines nothing
BACKENDS = {
    each.name: each
    for each in (
        Backend(
            "triton",
            "fastfm.kernels.gpu",
            is_default_for=lambda tensor: tensor.is_cuda,
            takes=lambda tensor: True,  # under its interpreter, CPU tensors too
            checks_ids=lambda tensor: not tensor.is_cpu,
            replays=True,
            leaves_to_torch=("pair_matrices",),
        ),
        Backend(
            "numba",
            "fastfm.kernels.cpu",
            is_default_for=lambda tensor: tensor.is_cpu,
            takes=lambda tensor: tensor.is_cpu or tensor.is_meta,
            checks_ids=lambda tensor: True,
            has_whole_step=True,
        ),
    )
}
_NAMES = (*BACKENDS, PLAIN)

_from_environment = os.environ.get("FASTFM_BACKEND") or None
if _from_environment is not None:
    check_choice("FASTFM_BACKEND", _from_environment, _NAMES)
_open_blocks: dict[object, str] = {}  # oldest first
_changing = threading.Lock()
_forced = _from_environment  # a plain global, because torch.compile cannot trace a ContextVar


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Inside a `with` block, force every op onto "triton", "numba" or "torch" (plain PyTorch).

    It holds for every thread, and where blocks overlap, the latest that is still open decides. A call that
    the backend cannot run raises `RuntimeError`. A backward pass uses the backend of its forward.

    Example:
        >>> with fastfm.backend("torch"):
        ...     fastfm.fm(torch.tensor([[[1., 2.], [3., 4.]]]))
        tensor([11.])
    """
    global _forced
    check_choice("backend", name, _NAMES)
    if torch.compiler.is_compiling():  # a trace is one thread's, and cannot take a lock
        before, _forced = _forced, name
        try:
            yield
        finally:
            _forced = before
        return
    block = object()
    with _changing:
        _forced = _open_blocks[block] = name
    try:
        yield
    finally:
        with _changing:
            del _open_blocks[block]
            _forced = next(reversed(_open_blocks.values()), _from_environment)


def forced_backend() -> str | None:
    return _forced


def backend_for(tensor: Tensor) -> str:
    """The name of the backend that is offered an op on `tensor` now."""
    defaults = (each for each in BACKENDS.values() if each.is_default_for(tensor))
    return _forced or next((each.name for each in defaults if not each.problem_on(tensor)), PLAIN)


def can_be_captured(tensor: Tensor) -> bool:
    """Whether a training step on `tensor`'s device never waits for it."""
    kernels = BACKENDS.get(backend_for(tensor))
    return tensor.is_cuda and kernels is not None and kernels.replays


def is_interpreted(tensor: Tensor) -> bool:
    """Whether kernels are forced onto a device that they can only be interpreted on."""
    kernels = BACKENDS.get(backend_for(tensor))
    return kernels is not None and not kernels.is_default_for(tensor)


def whole_step_code(tensor: Tensor) -> ModuleType | None:
    kernels = BACKENDS.get(backend_for(tensor))
    if kernels is None or not kernels.has_whole_step or kernels.declines("step", tensor, ()) is not None:
        return None
    return kernels.modules["step"]


def choose(forced: str | None, op: str, tensor: Tensor, arguments: tuple[Any, ...]) -> Backend | None:
    """The kernels for a call of `op` on `tensor`'s device, or None for plain PyTorch."""
    if forced is None:
        for each in BACKENDS.values():
            if each.is_default_for(tensor) and op not in each.leaves_to_torch:
                return None if each.declines(op, tensor, arguments) else each
    elif forced != PLAIN and op not in BACKENDS[forced].leaves_to_torch:
        chosen = BACKENDS[forced]
        reason = (
            chosen.declines(op, tensor, arguments) if chosen.takes(tensor) else f"x is on {tensor.device}"
        )
        if reason is not None:
            raise RuntimeError(f'the "{forced}" backend is forced, but {reason}')
        return chosen
    return None


def refuse_forced_kernels(forced: str | None, situation: str) -> None:
    """Call before running plain PyTorch where no kernel can."""
    if forced in BACKENDS:
        raise RuntimeError(f'the "{forced}" backend is forced, but only "{PLAIN}" runs {situation}')
