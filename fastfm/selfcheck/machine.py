"""Names for the hardware and software that a figure was measured on."""

import contextlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path

import torch

import fastfm


def _cpu_model() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1].strip()
    return platform.processor() or platform.machine()


def device_name(device: torch.device) -> str:
    """A CPU held to fewer instructions or threads has another name."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    instructions = torch.backends.cpu.get_cpu_capability()
    if numba_cpu := os.environ.get("NUMBA_CPU_NAME"):
        instructions += f", Numba for {numba_cpu}"
    return f"{_cpu_model()} ({instructions}, threads: {torch.get_num_threads()})"


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def versions() -> str:
    return (
        f"fastfm {fastfm.__version__}, torch {torch.__version__}, "
        f"{_version('Numba')}, {_version('Triton')}, Python {platform.python_version()}"
    )
