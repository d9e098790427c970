"""Small index tables that stay on a device between calls."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from fastfm.common.torch_internals import add_to_each, is_tracing_with_modes, is_transforming

# A CUDA graph replays raw addresses, so whatever it captured must outlive every cache.
_captured: dict[int, Tensor] = {}


class IndexTables:
    """Lists of integers, to be cached in place of their tensors. They are uploaded on first use."""

    def __init__(self, lists: Sequence[Sequence[int]], device: torch.device) -> None:
        self._numbers, self._sizes = list(itertools.chain(*lists)), [len(each) for each in lists]
        self._device, self._is_cuda = device, device.type == "cuda"
        self._uploaded: Sequence[Tensor] | None = None

    def tensors(self) -> Sequence[Tensor]:
        """Each list as an int64 tensor, for use in this call."""
        if self._is_cuda and torch.cuda.is_current_stream_capturing():
            if self._uploaded is None:
                # Not kept: it belongs to this graph, and holds nothing until a replay.
                return _write(self._numbers, self._device).split_with_sizes(self._sizes)
            in_use(self._uploaded[0])  # all are views of one allocation
        elif self._uploaded is None:
            with torch.inference_mode(False):
                self._uploaded = _upload(self._numbers, self._device).split_with_sizes(self._sizes)
        return self._uploaded


def _upload(numbers: list[int], device: torch.device) -> Tensor:
    """A tensor that is safe to cache."""
    if device.type != "cuda":
        return torch.tensor(numbers, dtype=torch.int64, device=device)
    # Another thread is outside the caller's stream and outside the private memory pool of
    # torch.compile's CUDA graphs, which refuses allocations that outlive the call.
    with ThreadPoolExecutor(1) as elsewhere:
        return elsewhere.submit(torch.tensor, numbers, dtype=torch.int64, device=device).result()


def _write(numbers: list[int], device: torch.device) -> Tensor:
    """By kernels alone, since an upload waits for the device, which a capture forbids."""
    written = torch.zeros(len(numbers), dtype=torch.int64, device=device)
    if places := [place for place, number in enumerate(numbers) if number]:
        add_to_each([written[place] for place in places], [numbers[place] for place in places])
    return written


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
    return _cached_tables(build, arguments, device).tensors()


@functools.lru_cache(maxsize=1024)
def _cached_tables(
    build: Callable[..., Sequence[Sequence[int]]], arguments: tuple[Hashable, ...], device: torch.device
) -> IndexTables:
    return IndexTables(build(*arguments), device)
