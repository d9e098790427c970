"""Which backend runs a call, and what happens when one declines."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastfm
from fastfm import optim
from fastfm.dispatch import backends, definition
from fastfm.dispatch.backends import backend_for
from tests.ops.cases import EVERY_OP, OPS, Inputs, case

X = torch.ones(2, 3, 4)


@pytest.fixture
def kernel_calls(monkeypatch):
    """The package of each forward and backward that kernels run."""
    packages, run = [], definition.without_autocast
    monkeypatch.setattr(
        definition, "without_autocast", lambda f, *a: packages.append(f.__module__) or run(f, *a)
    )
    return packages


def test_cpu_tensors_default_to_numba(kernel_calls):
    assert fastfm.fm(X).tolist() == [12, 12]
    assert kernel_calls == ["fastfm.kernels.cpu.fm"]


@pytest.mark.parametrize(("op", "kind"), EVERY_OP)
def test_forced_backend_is_the_one_that_runs(device, kernel_calls, op, kind):
    """The backward too, though it runs after the choice has changed."""
    forced = backend_for(X)
    result = case(op, kind)(Inputs(device))()
    with fastfm.backend("torch" if forced == "triton" else "triton"):
        result.sum().backward()
    ops = 2 if (op, forced) == ("bilinear", "numba") else 1  # the gather, and then its own kernels
    expected = {"triton": ["gpu"], "numba": ["cpu"], "torch": []}[forced] * 2 * ops
    assert [name.split(".")[2] for name in kernel_calls] == expected


@pytest.mark.parametrize(
    ("x", "k", "reason"),
    [
        (torch.arange(9), 3, "it takes no torch.int64"),
        (torch.arange(2000.0), 1500, "it selects at most 1,024"),
    ],
)
def test_a_declined_call_runs_plainly_unless_forced(kernel_calls, x, k, reason):
    assert torch.equal(fastfm.kmax_pool(x, k, 0), x.flip(0)[:k]) and not kernel_calls
    with (
        fastfm.backend("numba"),
        pytest.raises(RuntimeError, match=f'"numba" backend is forced, but {reason}'),
    ):
        fastfm.kmax_pool(x, k, 0)


def test_forced_kernels_do_not_run_plainly_under_torch_func():
    with fastfm.backend("numba"), pytest.raises(RuntimeError, match=r'only "torch" runs under torch\.func'):
        torch.func.grad(lambda x: fastfm.fm(x).sum())(X)


def test_a_library_that_does_not_load_is_reported_once(monkeypatch, kernel_calls):
    numba = backends.BACKENDS["numba"]
    for name, value in dict(modules={}, problem=None).items():
        monkeypatch.setattr(numba, name, value)
    monkeypatch.setitem(sys.modules, "fastfm.kernels.cpu.fm", None)
    with pytest.warns(UserWarning, match="Numba is installed but does not load") as caught:
        assert [fastfm.fm(X).tolist() for _ in range(2)] == [[12, 12]] * 2
    assert len(caught) == 1 and not kernel_calls and backend_for(X) == "torch"


def on_gpu(index):
    return SimpleNamespace(is_cuda=True, is_cpu=False, get_device=lambda: index)


@pytest.fixture
def gpus_tried(monkeypatch):
    """Triton can build for GPU 0, and not for GPU 1."""
    launch, tried = pytest.importorskip("fastfm.kernels.gpu.launch"), []
    monkeypatch.setattr(launch, "problem_with", lambda gpu: tried.append(gpu) or [None, "it is old"][gpu])
    monkeypatch.setattr(backends.BACKENDS["triton"], "gpu_problems", {-1: None})
    return tried


def test_a_gpu_that_triton_cannot_build_for_is_reported_once(gpus_tried):
    with pytest.warns(UserWarning, match="plain PyTorch, which is slower, because it is old") as caught:
        for op in ("fm", "optim", "fm"):
            assert backends.choose(None, op, on_gpu(1), ()) is None
            assert backends.choose(None, op, on_gpu(0), ()).name == "triton"
    assert len(caught) == 1 and gpus_tried == [1, 0]
    assert [backend_for(on_gpu(index)) for index in (0, 1)] == ["triton", "torch"]
    assert [backends.can_be_captured(on_gpu(index)) for index in (0, 1)] == [True, False]


@pytest.mark.filterwarnings("error")
def test_triton_forced_onto_such_a_gpu_raises(gpus_tried):
    with fastfm.backend("triton"), pytest.raises(RuntimeError, match="is forced, but it is old"):
        backends.choose("triton", "fm", on_gpu(1), ())


def test_backend_is_restored_after_an_error():
    with fastfm.backend("triton"):
        with pytest.raises(ValueError), fastfm.backend("torch"):
            assert backend_for(X) == "torch"
            fastfm.fm(X[0])
        assert backend_for(X) == "triton"


def test_overlapping_blocks_leave_nothing_forced():
    """As two threads would enter and leave them."""
    first, second = fastfm.backend("triton"), fastfm.backend("torch")
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert backend_for(X) == "torch"
    second.__exit__(None, None, None)
    assert backends.forced_backend() is None


def test_triton_from_the_environment_does_not_fall_back_on_cpu_tensors():
    environment = os.environ | {"FASTFM_BACKEND": "triton", "TRITON_INTERPRET": "0"}
    code = "import torch, fastfm; fastfm.fm(torch.ones(2, 3, 4))"
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode != 0 and "TRITON_INTERPRET" in done.stderr.splitlines()[-1]


class LikeApplesGpu(TorchDispatchMode):
    """Refuses float64 and device-side assertions."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert "assert_async" not in function.__name__
        result = function(*args, **(kwargs or {}))
        assert not any(getattr(x, "dtype", None) == torch.float64 for x in tree_leaves(result)), function
        return result


@pytest.mark.parametrize(("op", "kind"), [*((op, "everything") for op in OPS), ("kmax_pool", "tensor")])
def test_the_plain_backend_needs_no_float64_and_no_device_assertion(op, kind):
    t = Inputs("cpu")
    call, optimizer = case(op, kind)(t), optim.Adam(t.leaves.values())
    optimizer.param_groups[0].settings(torch.device("cpu"))  # which stay on the host
    before = [leaf.detach().clone() for leaf in t.leaves.values()]
    with fastfm.backend("torch"), LikeApplesGpu():
        call().sum().backward()
        optim.clip_grad_norm_(t.leaves.values(), 1.0)
        optimizer.step()
    assert not all(map(torch.equal, before, t.leaves.values()))


def test_a_backend_block_inside_a_compiled_function(kernel_calls):
    def plainly(x):
        with fastfm.backend("torch"):
            return fastfm.fm(x)

    assert torch.compile(plainly, fullgraph=True, backend="aot_eager")(X).tolist() == [12, 12]
    assert not kernel_calls and backends.forced_backend() is None


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_default_device_does_not_draw_a_cpu_step_away(backend):
    model, ids = fastfm.models.CCPM([5] * 4, 8, sparse=True), torch.randint(5, (6, 4))
    optimizer = optim.Adam(model.parameters())
    with fastfm.backend(backend), torch.device("meta"):
        model(ids).sum().backward()
        optim.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert all(each.grad.is_cpu for each in model.parameters())
