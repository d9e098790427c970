"""Splitting a batch, so that temporaries stay in a CPU's cache and small beside a GPU's memory."""

from collections.abc import Iterator

import torch

CPU_ELEMENTS = 2**20
DEVICE_ELEMENTS = 2**25


def pieces(batch: int, elements_per_sample: int, device: torch.device, cpu_scale: int = 1) -> Iterator[slice]:
    """Slices that cover `batch` samples, as equal as can be, and each of at least one sample.

    On the CPU they are `cpu_scale` times the usual size.
    """
    budget = CPU_ELEMENTS * cpu_scale if device.type == "cpu" else DEVICE_ELEMENTS
    count = max(-(-batch // max(budget // max(elements_per_sample, 1), 1)), 1)
    size = max(-(-batch // count), 1)
    for start in range(0, batch, size):
        yield slice(start, min(start + size, batch))
