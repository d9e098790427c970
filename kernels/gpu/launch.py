"""Launching a kernel in a few microseconds of Python, which is what decides at ordinary batch sizes.

Every private name of Triton that fastfm uses is in this file.
"""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from fastfm.common.torch_internals import current_gpu, current_stream
from fastfm.kernels.gpu.binding import binder

INTERPRETED: bool = triton.knobs.runtime.interpret
_MAX_PROGRAMS = 2**31 - 1
_OLDEST_CHIP = 70  # before it there are no relaxed atomics, so the backward kernels do not assemble
# One stage: more would send every load of ids through shared memory. Fusion is off by default from 3.10.
_OPTIONS = {"num_stages": 1, "sanitize_overflow": False, "enable_fp_fusion": True}
_RUNTIME = triton.knobs.runtime
# The versions whose launcher is known to take what `Kernel` passes it. Others get the public launch.
_LAUNCHER_IS_KNOWN = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))


def architecture() -> Any:
    """Of the current GPU, such as 90 or "gfx942"."""
    return triton.runtime.driver.active.get_current_target().arch


def problem_with(gpu: int) -> str | None:
    """Why Triton cannot build kernels for this GPU. An empty one tries each tool that they need."""
    if INTERPRETED or not torch.cuda.is_available():  # fake tensors need no GPU
        return None
    try:
        with torch.cuda.device(gpu):
            chip = architecture()
            if isinstance(chip, int) and chip < _OLDEST_CHIP:
                return f"the kernels need sm_{_OLDEST_CHIP} or later, and GPU {gpu} is sm_{chip}"
            compiled = triton.jit(_empty).warmup(grid=(1,), **_OPTIONS)
            compiled[1, 1, 1]  # builds its launcher and loads it, but does not launch
    except Exception as error:  # each missing tool raises a type of its own
        return f"Triton cannot build for GPU {gpu} ({type(error).__name__}: {error})"
    return None


def _empty() -> None:
    pass


def _is_profiled() -> bool:
    """Each hook is a chain of calls, unless someone has assigned a function or None to it."""
    before, after = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def even_share(size: int, most: int) -> int:
    """The length of the fewest equal chunks, of at most `most`, that cover `size`."""
    return cdiv(size, cdiv(size, most)) if size else 1


def block_size(size: int, largest: int, smallest: int = 1) -> int:
    """The power of two that covers `size`, within limits."""
    return max(min(1 << max(size - 1, 0).bit_length(), largest), smallest)


class _Constants(dict):
    """A dataclass whose attributes read as `tl.constexpr`, which shapes and `tl.static_range` insist on.

    It is a dict because Triton writes every constant as JSON before it calls a JIT hook.
    """

    def __init__(self, plan: Any) -> None:
        super().__init__(plan=repr(plan))
        vars(self).update({name: static(value) for name, value in vars(plan).items()})

    def __repr__(self) -> str:
        return self["plan"]  # Triton's caches and the names of its functions are made from this

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self["plan"])


_constants_of: Callable[[Any], _Constants] = functools.lru_cache(maxsize=1024)(_Constants)


def static(value: Any) -> Any:
    """Mark a value as known at compile time. Needed for members of tuple arguments."""
    if INTERPRETED:
        return value
    return tl.constexpr(_constants_of(value) if dataclasses.is_dataclass(value) else value)


class Kernel:
    """Decorates a Triton kernel; call it as `kernel(programs, out=out, x=x, BLOCK=64, num_warps=4)`.

    The grid has one axis, the only one that reaches past 65,535. Annotate each parameter: `tl.tensor`, which
    may be None; a NamedTuple of those that ends in one interned `static` value; a number's type, such as
    `tl.int64`; and last the `tl.constexpr` ones. Numbers are never specialised on, so no batch size compiles
    again. `tl.device_assert` is live. `registers` tells NVIDIA's assembler to use that many; left alone, it
    saves them by running loads one after another.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = list(inspect.signature(function).parameters.values())
        numbers = [each.name for each in parameters if isinstance(each.annotation, tl.dtype)]
        self.jit = triton.jit(function, do_not_specialize=numbers, debug=True)
        self._dynamic = sum(each.annotation is not tl.constexpr for each in parameters)
        self._in_order = operator.itemgetter(*(each.name for each in parameters))
        self._bind = binder(parameters)
        self._compiled: dict[tuple, tuple] = {}

    def __call__(
        self, programs: int, /, *, num_warps: int = 4, registers: int | None = None, **named: Any
    ) -> None:
        if not programs:
            return
        kinds, raw, tensor = self._bind(**named)
        device = tensor.get_device()
        signature = kinds, num_warps, registers, device
        known = self._compiled.get(signature)
        if known is None or device != current_gpu() or _is_profiled():
            budget = num_warps, registers
            self._launch_through_triton(programs, self._in_order(named), budget, tensor.device, signature)
        else:
            run, function, metadata, _ = known
            run(programs, 1, 1, current_stream(device), function, metadata, None, None, None, *raw)

    def _launch_through_triton(
        self, programs: int, arguments: tuple, budget: tuple, device: torch.device, signature: tuple
    ) -> None:
        if programs > _MAX_PROGRAMS:
            raise ValueError(f"this input needs {programs} blocks, above the GPU's limit: split the batch")
        if device.type != ("cpu" if INTERPRETED else "cuda"):
            raise ValueError(
                'the "triton" backend takes GPU tensors, or CPU tensors if TRITON_INTERPRET=1 is set '
                f"before Triton is imported; got a tensor on {device} with the interpreter "
                f"{'on' if INTERPRETED else 'off'}"
            )
        if INTERPRETED:
            self.jit[(programs,)](*arguments)
            return
        with torch.cuda.device(device):
            compiled = self.through_triton(programs, arguments, budget, warmup=False)
        # On AMD, Triton also specialises on each tensor's size. A profiler may have altered the code.
        if _LAUNCHER_IS_KNOWN and torch.version.hip is None and compiled is not None and not _is_profiled():
            # Dropping `compiled` would unload its code. Dropping a marked value would free its id, which
            # is in the signature, for reuse.
            held = compiled, [argument[-1] for argument in arguments if isinstance(argument, tuple)]
            self._compiled[signature] = compiled.run, compiled.function, compiled.packed_metadata, held

    def through_triton(self, programs: int, arguments: tuple, budget: tuple, warmup: bool) -> Any:
        """Compile and, unless `warmup`, launch."""
        constants = [static(each).value for each in arguments[self._dynamic :]]
        options = {"num_warps": budget[0], **_OPTIONS}
        if triton.runtime.driver.active.get_current_target().backend == "cuda":
            options["maxnreg"] = budget[1]
        start = (
            functools.partial(self.jit.run, grid=(programs,), warmup=True) if warmup else self.jit[programs,]
        )
        return start(*arguments[: self._dynamic], *constants, **options)
