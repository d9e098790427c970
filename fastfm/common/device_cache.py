"""Small index tables that stay on a device between calls."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from fastfm.common.torch_internals import is_tracing_with_modes, is_transforming

# A CUDA graph replays raw addresses, so whatever it captured must outlive every cache.
_captured: dict[int, Tensor] = {}


def upload(numbers: Sequence, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A tensor that is safe to cache."""
    if device.type != "cuda":
        return torch.tensor(numbers, dtype=dtype, device=device)
    # Another thread is outside the caller's stream and outside the private memory pool of
    # torch.compile's CUDA graphs, which refuses allocations that outlive the call.
    with ThreadPoolExecutor(1) as elsewhere:
        return elsewhere.submit(torch.tensor, numbers, dtype=dtype, device=device).result()


def in_use(constant: Tensor) -> Tensor:
    """Pass a cached tensor through here on its way to a kernel."""
    if constant.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured[id(constant)] = constant
    return constant


def index_tables(
    build: Callable[..., Sequence[Sequence[int]]], arguments: tuple[Hashable, ...], device: torch.device
) -> Sequence[Tensor]:
    """Each list of `build(*arguments)` as an int64 tensor: cached, or a constant of a traced graph."""
    if torch.compiler.is_compiling() or is_transforming() or is_tracing_with_modes():
        return [torch.tensor(each, dtype=torch.int64, device=device) for each in build(*arguments)]
    tables = _cached_tables(build, arguments, device)
    in_use(tables[0])  # all are views of one allocation
    return tables


@functools.lru_cache(maxsize=1024)
def _cached_tables(
    build: Callable[..., Sequence[Sequence[int]]], arguments: tuple[Hashable, ...], device: torch.device
) -> Sequence[Tensor]:
    lists = build(*arguments)
    with torch.inference_mode(False):
        return upload(list(itertools.chain(*lists)), device).split_with_sizes([len(each) for each in lists])
