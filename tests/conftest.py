"""One set of tests for each backend: PyTorch, Numba, and Triton on a GPU or else under its interpreter."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import fastfm

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# Each new shape compiles a kernel on a GPU, which takes longer than interpreting it.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=6 if HAS_GPU else 12,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

TARGETS = ["torch-cpu", "numba-cpu", *(["torch-cuda", "triton-cuda"] if HAS_GPU else ["triton-cpu"])]


@contextmanager
def forcing(target):
    backend, name = target.split("-")
    with fastfm.backend(backend):
        yield torch.device(name)


@pytest.fixture(params=TARGETS)
def device(request):
    """The device to put tensors on, with a backend forced for the test."""
    with forcing(request.param) as device:
        yield device


@pytest.fixture(params=[target for target in TARGETS if not target.startswith("torch")])
def kernel_device(request):
    """As `device`, for what the kernels promise and plain PyTorch does not."""
    with forcing(request.param) as device:
        yield device


@pytest.fixture
def gpu():
    if not HAS_GPU:
        pytest.skip("needs a GPU")
    return torch.device("cuda")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data_folder():
    folder = Path(os.environ.get("FASTFM_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no real data at {folder}; set FASTFM_DATA")
    return folder
