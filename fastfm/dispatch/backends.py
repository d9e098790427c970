"""Which backend runs an op."""

import functools
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

from fastfm.common.checks import check_choice

BACKENDS = ("triton", "torch")
HAS_TRITON = importlib.util.find_spec("triton") is not None

# A plain global, because torch.compile cannot trace a ContextVar.
_forced = os.environ.get("FASTFM_BACKEND") or None
if _forced is not None:
    check_choice("FASTFM_BACKEND", _forced, BACKENDS)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force "triton" or "torch", in every thread. A backward pass uses the backend of its forward."""
    global _forced
    check_choice("backend", name, BACKENDS)
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def backend_for(tensor: torch.Tensor) -> str:
    """The name of the backend that an op on `tensor` uses now."""
    if _forced is None:
        return "triton" if tensor.is_cuda and HAS_TRITON else "torch"
    if _forced == "triton" and not HAS_TRITON:
        raise RuntimeError('the "triton" backend is forced, but Triton is not installed')
    return _forced


@functools.cache
def backend_module(name: str, backend: str) -> ModuleType:
    return importlib.import_module(f"fastfm.{'kernels.gpu' if backend == 'triton' else 'fallback'}.{name}")
