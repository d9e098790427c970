"""Splitting a batch, so that temporaries stay in a CPU's cache and small beside a GPU's memory."""

import torch

CPU_ELEMENTS = 2**19
DEVICE_ELEMENTS = 2**25


def pieces(batch: int, elements_per_sample: int, device: torch.device) -> list[slice]:
    """Slices that cover `batch` samples, as equal as can be, and each of at least one sample."""
    budget = CPU_ELEMENTS if device.type == "cpu" else DEVICE_ELEMENTS
    count = max(-(-batch // max(budget // max(elements_per_sample, 1), 1)), 1)
    size = max(-(-batch // count), 1)
    return [slice(start, min(start + size, batch)) for start in range(0, batch, size)]
