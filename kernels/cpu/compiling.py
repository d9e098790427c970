"""Compiling with Numba, and keeping the machine code on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba

from fastfm.kernels.cpu.vectors import CPU_FEATURES

_INNER = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
# For the functions that kernels call.
inlined: Callable[[Any], Any] = numba.njit(forceinline=True, **_INNER)
outlined: Callable[[Any], Any] = numba.njit(forceinline=False, **_INNER)

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_EDITION = hashlib.sha256(_SOURCES + f"{numba.__version__} {numba.config.CPU_NAME} {CPU_FEATURES}".encode())


def compile_once(compiler: Callable[..., Any], function: Any, variant: str, **names: Any) -> Any:
    """`compiler(cache=True)(function)`, where `names` stand in for some of the function's globals.

    Each variant gets a cache file of its own. Numba sees no change in the files that a function calls into,
    and processes that add to one file at once can mix its entries up.
    """
    digest = _EDITION.copy()
    digest.update(variant.encode())
    copy = FunctionType(function.__code__, function.__globals__ | names)
    copy.__qualname__ = f"{function.__name__}_{digest.hexdigest()[:20]}"
    try:
        return compiler(cache=True)(copy)
    except (RuntimeError, OSError):  # no folder can be written, or the disk is full
        return compiler(cache=False)(copy)
