"""Launching a kernel in a few microseconds of Python, which is what decides at ordinary batch sizes.

Every private name of Triton that fastfm uses is in this file.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfm.common.torch_internals import current_gpu, current_stream

INTERPRETED: bool = triton.knobs.runtime.interpret
_MAX_PROGRAMS = 2**31 - 1


def architecture() -> Any:
    """Of the current GPU, such as 90 or "gfx942"."""
    return triton.runtime.driver.active.get_current_target().arch


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def even_share(size: int, most: int) -> int:
    """The length of the fewest equal chunks, of at most `most`, that cover `size`."""
    return cdiv(size, cdiv(size, most)) if size else 1


def block_size(size: int, largest: int, smallest: int = 1) -> int:
    """The power of two that covers `size`, within limits."""
    return max(min(1 << max(size - 1, 0).bit_length(), largest), smallest)


@dataclasses.dataclass(frozen=True)
class _Constants:
    """A dataclass whose attributes read as `tl.constexpr`, which shapes and `tl.static_range` insist on."""

    plan: Any

    def __getattr__(self, name: str) -> Any:
        return static(vars(self.plan)[name]) if name in vars(self.plan) else super().__getattribute__(name)


def static(value: Any) -> Any:
    """Mark a value as known at compile time. Needed for members of tuple arguments."""
    if INTERPRETED:
        return value
    return tl.constexpr(_Constants(value) if dataclasses.is_dataclass(value) else value)


class Kernel:
    """Decorates a Triton kernel; call it as `kernel(programs, *arguments, num_warps=4)`.

    The grid has one axis, the only one that reaches past 65,535. Arguments are positional: tensors,
    None, tuples of tensors that end in one interned `static` value, and numbers; then the
    `tl.constexpr` ones. Annotate numbers with their type (`tl.int64`, `tl.float32`): they are never
    specialised on, so no batch size compiles again. `tl.device_assert` is live. `registers`
    tells NVIDIA's assembler to use that many; left alone, it saves them by running loads one after another.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        numbers = [each.name for each in parameters if isinstance(each.annotation, tl.dtype)]
        self.jit = triton.jit(function, do_not_specialize=numbers, debug=True)
        self._dynamic = sum(each.annotation is not tl.constexpr for each in parameters)
        self._compiled: dict[tuple, tuple] = {}

    def __call__(
        self, programs: int, *arguments: Any, num_warps: int = 4, registers: int | None = None
    ) -> None:
        if not programs:
            return
        # What Triton would specialise on, and the addresses that its launcher would extract.
        key: list[Any] = [num_warps, registers]
        raw: list[Any] = []
        for argument in arguments[: self._dynamic]:
            if isinstance(argument, Tensor):
                tensor, address = argument, argument.data_ptr()
                key += (argument.dtype, address & 15)
                raw.append(address)
            elif isinstance(argument, tuple):
                addresses: list[int | None] = []
                for member in argument[:-1]:
                    if member is None:
                        key.append(None)
                        addresses.append(None)
                    else:
                        tensor, address = member, member.data_ptr()
                        key += (member.dtype, address & 15)
                        addresses.append(address)
                key.append(id(argument[-1]))
                raw.append((*addresses, None))
            else:
                key.append(argument is None)
                raw.append(argument)
        constants, device = arguments[self._dynamic :], tensor.get_device()
        signature = (*key, device, constants)
        known = self._compiled.get(signature)
        if known is None or device != current_gpu():
            self._launch_through_triton(programs, arguments, (num_warps, registers), tensor.device, signature)
        else:
            run, function, metadata, _ = known
            stream = current_stream(device)
            run(programs, 1, 1, stream, function, metadata, None, None, None, *raw, *constants)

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
        if torch.version.hip is None:  # on AMD, Triton also specialises on each tensor's size
            # Holding the marked values keeps their ids, which are in the signature, from being reused.
            marked = [argument[-1] for argument in arguments if isinstance(argument, tuple)]
            self._compiled[signature] = compiled.run, compiled.function, compiled.packed_metadata, marked

    def through_triton(self, programs: int, arguments: tuple, budget: tuple, warmup: bool) -> Any:
        """Compile and, unless `warmup`, launch."""
        constants = [static(each).value for each in arguments[self._dynamic :]]
        # One stage: more would send every load of ids through shared memory.
        options = {"num_warps": budget[0], "num_stages": 1, "sanitize_overflow": False}
        if triton.runtime.driver.active.get_current_target().backend == "cuda":
            options["maxnreg"] = budget[1]
        return self.jit.run(
            *arguments[: self._dynamic], *constants, grid=(programs,), warmup=warmup, **options
        )
