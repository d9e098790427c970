"""Small index tables that stay on a device between calls."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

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
