"""Running a kernel's parts on several threads: the one use of Numba's threading layer."""

import functools
import multiprocessing
import os
import threading
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types

from fastfm.kernels.cpu.compiling import compile_once, inlined
from fastfm.kernels.cpu.vectors import Code, address_of, pointer_to, primitive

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


@inlined
def _run_part(phase: Any, part: int) -> int:
    failures = 0
    for at in range(phase[1]):
        failures += _call_address(phase[2 + 2 * at], phase[3 + 2 * at], part, phase[0])
    return failures


def _run_phases(address: int, in_parallel: bool) -> int:
    phase, failures = pointer_to(address, numba.int64), 0
    while phase[0] and not failures:
        start = address_of(phase)  # the loop below can share numbers, but no pointers
        if in_parallel and phase[0] > 1:
            for part in numba.prange(phase[0]):
                failures += _run_part(pointer_to(start, numba.int64), numba.int64(part))
        else:
            for turn in range(phase[0]):
                failures += _run_part(phase, turn)
        phase += 2 + 2 * phase[1]
    return failures


@functools.cache
def _compiled_phases() -> Any:
    # Starting the layer sets OpenMP's thread count, which torch shares, and fixes how processes start.
    threads, start_method = torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True)
    compiler = functools.partial(numba.njit, "int64(int64, boolean)", parallel=True, nogil=True)
    compiled = compile_once(compiler, _run_phases, "")
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    multiprocessing.set_start_method(start_method, force=True)
    return compiled


def run_phases(phases: int, parts: int) -> int:
    """Run the phases at that address in turn, on up to `parts` threads. Returns how many calls failed.

    In int64s, a phase is its parts, its number of launches, and each one's code and arguments; a zero ends
    the list. Each part calls `code(arguments, part, parts)` for every launch in turn.
    """
    run = _compiled_phases()
    if parts == 1 or not _layer.acquire(blocking=False):
        return run(phases, False)
    before = numba.get_num_threads()
    try:
        numba.set_num_threads(min(parts, numba.config.NUMBA_NUM_THREADS))
        return run(phases, True)
    finally:
        numba.set_num_threads(before)
        _layer.release()
