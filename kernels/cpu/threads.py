"""Running a kernel's parts on several threads: the one use of Numba's threading layer."""

import functools
import os
import threading
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types

from fastfm.kernels.cpu.compiling import compile_once
from fastfm.kernels.cpu.vectors import Code, primitive

_WORK_PER_THREAD = 2**16  # numbers handled; with fewer, waking a thread costs more than it saves

# Numba's `workqueue` layer aborts on a second caller, and its OpenMP layer ends a forked child that uses it.
# Whoever does not get this lock runs its parts one after another, with the same result.
_layer = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _layer.acquire(blocking=False))


def parts_for(work: int) -> int:
    """How many threads a kernel that handles so many numbers is worth."""
    return 1 if work < 2 * _WORK_PER_THREAD else min(work // _WORK_PER_THREAD, torch.get_num_threads())


@primitive(lambda *_: types.int64)
def _call_address(code: Code, address: ir.Value, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(address.type, [each.type for each in arguments])
    return code.call(code.inttoptr(address, signature.as_pointer()), arguments)


def _each_part(entry: int, arguments: int, parts: int) -> int:
    failures = 0
    for part in numba.prange(parts):
        failures += _call_address(entry, arguments, numba.int64(part), parts)
    return failures


@functools.cache
def _in_parallel() -> Any:
    threads = torch.get_num_threads()
    compiler = functools.partial(numba.njit, "int64(int64, int64, int64)", parallel=True, nogil=True)
    compiled = compile_once(compiler, _each_part, "")
    if torch.get_num_threads() != threads:  # starting the layer sets OpenMP's count, which torch shares
        torch.set_num_threads(threads)
    return compiled


def run_parts(entry: Any, address: int, arguments: int, parts: int) -> int:
    """Call `entry(arguments, part, parts)`, which is at `address`, for each part. Returns how many failed."""
    if not _layer.acquire(blocking=False):
        return sum(entry(arguments, part, parts) for part in range(parts))
    try:
        each_part, before = _in_parallel(), numba.get_num_threads()
        numba.set_num_threads(min(parts, numba.config.NUMBA_NUM_THREADS))
        try:
            return each_part(address, arguments, parts)
        finally:
            numba.set_num_threads(before)
    finally:
        _layer.release()
