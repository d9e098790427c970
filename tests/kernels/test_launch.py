"""The host's side of a launch, with stand-ins for the GPU and for what Triton compiles."""

import contextlib
import dataclasses
import gc
import json
import weakref
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from fastfm.common import device_cache

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from fastfm.kernels.gpu import launch  # noqa: E402


@pytest.fixture
def chip(monkeypatch):
    """Pretend that there is an sm_90."""
    target = SimpleNamespace(backend="cuda", arch=90)
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "current_gpu", lambda: 0)
    monkeypatch.setattr(launch, "current_stream", lambda gpu: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(get_current_target=lambda: target))
    return target


class OnGpu(torch.Tensor):
    device = torch.device("cuda", 0)

    def get_device(self):
        return 0


class Compiled:
    function = packed_metadata = None

    def __init__(self, routes):
        self.run = lambda *arguments: routes.append("direct")


class Jit:
    """Notes each launch's route, and keeps nothing that it compiles."""

    def __init__(self):
        self.routes = []

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *arguments, **options):
        self.routes.append("public")
        compiled = Compiled(self.routes)
        self.options, self.compiled = options, weakref.ref(compiled)
        return compiled


def nothing(x: tl.tensor, bias: tl.tensor):
    pass


@pytest.fixture
def kernel(chip, monkeypatch):
    monkeypatch.setattr(launch, "_LAUNCHER_IS_KNOWN", True)
    kernel = launch.Kernel(nothing)
    kernel.jit = Jit()
    return kernel


def routes(kernel, launches):
    kernel.jit.routes.clear()
    for _ in range(launches):
        kernel(1, bias=None, x=torch.zeros(4).as_subclass(OnGpu))
    return kernel.jit.routes


def test_later_launches_are_direct_and_keep_the_code_loaded(kernel):
    assert routes(kernel, 3) == ["public", "direct", "direct"]
    gc.collect()
    assert kernel.jit.compiled() is not None


class Pair(NamedTuple):
    data: torch.Tensor
    scales: torch.Tensor | None
    mode: object


def every_kind(out: tl.tensor, x: Pair, count: tl.int64, BLOCK: tl.constexpr):
    pass


def test_what_triton_specialises_on_is_told_apart():
    bind, data, mode = launch.Kernel(every_kind)._bind, torch.zeros(8), object()
    usual = dict(out=data, x=Pair(data, None, mode), count=8, BLOCK=4)
    kinds, raw, _ = bind(**usual)
    assert raw == (data.data_ptr(), (data.data_ptr(), None, None), 8, 4)
    assert bind(**usual | dict(out=data[4:], count=1))[0] == kinds
    outs = [dict(out=each) for each in (None, data[1:], data.double())]
    pairs = [Pair(data, data, mode), Pair(data[1:], None, mode), Pair(data, None, "another mode")]
    changes = [{}, *outs, *(dict(x=each) for each in pairs), dict(BLOCK=8)]
    assert len({bind(**usual | change)[0] for change in changes}) == len(changes)


def test_floating_point_fusion_is_asked_for(kernel):
    routes(kernel, 1)
    assert kernel.jit.options["enable_fp_fusion"] is True


def test_an_unknown_version_gets_the_public_launch(kernel, monkeypatch):
    monkeypatch.setattr(launch, "_LAUNCHER_IS_KNOWN", False)
    assert routes(kernel, 2) == ["public", "public"]


@pytest.mark.parametrize("hook", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.parametrize("chained", [True, False])
def test_a_profiler_sees_every_launch(kernel, monkeypatch, hook, chained):
    @contextlib.contextmanager
    def profiling():
        with monkeypatch.context() as patch:
            if chained:
                patch.setattr(getattr(triton.knobs.runtime, hook), "calls", [print])
            else:
                patch.setattr(triton.knobs.runtime, hook, print)
            yield

    for after in (["public", "direct"], ["direct", "direct"]):  # what it compiled is not kept
        with profiling():
            assert routes(kernel, 2) == ["public", "public"]
        assert routes(kernel, 2) == after


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    values: int
    total: tl.dtype


def test_a_plan_can_be_written_for_a_jit_hook(chip):
    small, large = (launch.static(Plan(size, tl.float32)).value for size in (1, 2))
    assert (small.values.value, small.total.value) == (1, tl.float32)
    assert json.dumps(small) != json.dumps(large) and repr(small) != repr(large) and len({small, large}) == 2


def test_an_old_chip_is_a_problem(chip):
    chip.arch = 61
    assert launch.problem_with(1) == "the kernels need sm_70 or later, and GPU 1 is sm_61"


def test_a_missing_c_compiler_is_a_problem(chip, monkeypatch, tmp_path):
    from triton.backends.nvidia import driver

    monkeypatch.setattr(driver, "library_dirs", list)
    monkeypatch.setattr(launch, "architecture", driver.CudaDriver)  # as Triton's first use of a GPU does
    monkeypatch.delenv("CC", raising=False)
    for name in ("PATH", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    assert "Failed to find C compiler" in launch.problem_with(0)


def test_this_gpu_has_no_problem(gpu):
    assert launch.problem_with(0) is None


def test_tables_first_met_in_a_capture_are_neither_uploaded_nor_kept(monkeypatch):
    lists, uploads, upload = [[2**62 + 1, 0, -1], [], [7]], [], device_cache._upload
    monkeypatch.setattr(device_cache, "_upload", lambda *given: uploads.append(given) or upload(*given))
    tables = device_cache.IndexTables(lists, torch.device("cpu"))
    tables._is_cuda = True

    def read(capturing):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
        tensors = tables.tensors()
        assert [each.tolist() for each in tensors] == lists
        return tensors[0]

    assert read(capturing=True) is not read(capturing=True) and not uploads
    assert read(capturing=False) is read(capturing=True) is read(capturing=False) and len(uploads) == 1
