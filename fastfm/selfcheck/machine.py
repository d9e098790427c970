"""Names for the hardware and software that a figure was measured on."""

import platform

import torch

import fastfm

HAS_TRITON = True


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}, threads: {threads})"


def versions() -> str:
    triton = "no Triton"
    if HAS_TRITON:
        from triton import __version__

        triton = f"Triton {__version__}"
    python = platform.python_version()
    return f"fastfm {fastfm.__version__}, torch {torch.__version__}, {triton}, Python {python}"
