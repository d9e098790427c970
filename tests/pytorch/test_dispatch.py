"""The registered ops, and the tensors and tracers that go through them."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import fastfm
from tests.pytorch.everything import DIM, SIZES, Everything, assert_agree, run, sample

OPS = ("dense", "fm", "pairwise", "ffm", "conv_topk", "kmax_pool")


class Marked(torch.Tensor):
    """A subclass that changes nothing, as libraries use to tag their tensors."""


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastfm":
            self.calls.setdefault(op, args)
        return op(*args, **kwargs or {})


def describe(tensors):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def test_opcheck(model, device, monkeypatch):
    monkeypatch.setattr(fastfm.dispatch.guards, "are_ordinary", lambda tensors: False)
    monkeypatch.setattr(fastfm.dispatch.guards, "needs_dispatcher", lambda *arguments: True)
    inputs = sample(3, device)
    with Recorder() as recorder:
        run(model.to(device), model, inputs)
    assert {op.name() for op in recorder.calls} == {
        f"fastfm::{op}{end}" for op in OPS for end in ("", "_backward")
    }
    for op, arguments in recorder.calls.items():
        forward = "backward" not in op.name()
        leaves = pytree.tree_map_only(
            torch.Tensor, lambda t, on=forward: t.detach().requires_grad_(on and t.requires_grad), arguments
        )
        torch.library.opcheck(op, leaves)


def test_meta_tensors_give_the_real_shapes(model):
    expected = describe(run(model, model, sample(6)))
    with torch.device("meta"):
        empty = Everything()
    results = run(empty, empty, sample(6, "meta"))
    assert describe(results) == expected
    assert all(result.is_meta for result in results.values())


def test_fake_tensors_give_the_real_shapes(model, device):
    expected = describe(run(model, model.to(device), sample(6, device)))
    with FakeTensorMode(), device:
        fake = Everything()
        assert describe(run(fake, fake, sample(6, device))) == expected


def test_real_tensors_under_a_fake_mode_reach_no_kernel(device):
    x = torch.randn(6, 4, DIM, device=device)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert fastfm.pairwise_dot(x).shape == (6, 6)


def test_a_sparse_meta_table_gets_a_gradient():
    machine = fastfm.nn.FactorizationMachine(SIZES, DIM, sparse=True, device="meta")
    machine(sample(6, "meta")[0]).sum().backward()
    assert machine.embedding.weight.grad.shape == (sum(SIZES), DIM)


def test_a_tensor_subclass_keeps_sparse_gradients(device):
    machine = fastfm.nn.FactorizationMachine(SIZES, DIM, sparse=True, device=device)
    ids = sample(6, device)[0]
    plain, marked = (
        torch.autograd.grad(machine(each).sum(), machine.embedding.weight)[0]
        for each in (ids, ids.as_subclass(Marked))
    )
    assert marked.is_sparse
    assert_agree(marked.to_dense(), plain.to_dense())


def test_make_fx_records_the_op(device):
    graph = make_fx(lambda x: fastfm.kmax_pool(x, 2, 1))(torch.randn(6, 4, DIM, device=device))
    x = torch.randn(6, 4, DIM, device=device)
    assert torch.equal(graph(x), x.topk(2, 1).values)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_is_refused():
    with pytest.raises(RuntimeError, match=r"use torch\.export\.export"):
        torch.jit.trace(lambda x: fastfm.fm(x), torch.randn(6, 4, DIM))


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
def test_torch_func_points_to_the_reference(transform):
    x = torch.randn(6, 4, DIM)
    with pytest.raises(RuntimeError, match=r"fastfm\.reference"):
        transform(lambda x: fastfm.fm(x.view(-1, 4, DIM)).sum())(x)
    assert len(transform(lambda x: fastfm.reference.fm(x.view(-1, 4, DIM)).sum())(x)) == len(x)
