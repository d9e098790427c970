"""The registered ops, and the tensors and tracers that go through them."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import fastfm
from fastfm.dispatch import guards
from fastfm.dispatch.backends import backend_for
from tests.ops.cases import EVERY_OP, Inputs, case
from tests.pytorch.everything import DIM, SIZES, Everything, assert_agree, run, sample

OPS = ("dense", "fm", "pairwise", "ffm", "hofm", "afm", "cin", "conv_topk", "kmax_pool")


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


def test_opcheck(model, kernel_device, monkeypatch):
    monkeypatch.setattr(guards, "are_ordinary", lambda tensors: False)
    monkeypatch.setattr(guards, "needs_dispatcher", lambda *arguments: True)
    inputs = sample(3, kernel_device)
    with Recorder() as recorder:
        run(model.to(kernel_device), model, inputs)
    ops = [*OPS, "pair_matrices"] if backend_for(inputs[0]) == "numba" else OPS
    assert {op.name() for op in recorder.calls} == {
        f"fastfm::{op}_{end}" for op in ops for end in ("forward", "backward")
    }
    for op, arguments in recorder.calls.items():
        torch.library.opcheck(op, pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments))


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
    (plain,) = torch.autograd.grad(machine(ids).sum(), machine.embedding.weight)
    machine(ids.as_subclass(Marked)).sum().backward()
    assert machine.embedding.weight.grad.is_sparse
    assert_agree(machine.embedding.weight.grad.to_dense(), plain.to_dense())


def test_make_fx_records_the_op(device):
    graph = make_fx(lambda x: fastfm.kmax_pool(x, 2, 1))(torch.randn(6, 4, DIM, device=device))
    x = torch.randn(6, 4, DIM, device=device)
    assert torch.equal(graph(x), x.topk(2, 1).values)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_is_refused():
    with pytest.raises(RuntimeError, match=r"use torch\.export\.export"):
        torch.jit.trace(lambda x: fastfm.fm(x), torch.randn(6, 4, DIM))


@pytest.mark.parametrize(("op", "kind"), [*EVERY_OP, ("fm", "everything")])
def test_torch_func_gives_gradients_by_sample_and_tangents(op, kind):
    t = Inputs("cpu", torch.float64)
    call = case(op, kind)(t)
    is_leaf = {id(leaf) for leaf in t.leaves.values()}
    tensors, spec = pytree.tree_flatten(call.arguments)
    places = [at for at, each in enumerate(tensors) if id(each) in is_leaf]
    primals = tuple(tensors[at].detach() for at in places)
    tangents = tuple(map(torch.randn_like, primals))

    def transformed(library):
        def function(*given):
            swapped = [dict(zip(places, given, strict=True)).get(at, each) for at, each in enumerate(tensors)]
            return call(library, **pytree.tree_unflatten(swapped, spec)).sin().reshape(5, -1).sum(1)

        jacobian = torch.func.jacrev(function, tuple(range(len(primals))))(*primals)
        return jacobian, torch.func.jvp(function, primals, tangents)

    if kind == "everything":  # its first-order tables are modules, which hold their own tensors
        call.arguments.pop("linear")
        tensors, spec = pytree.tree_flatten(call.arguments)
    torch.testing.assert_close(transformed(fastfm), transformed(fastfm.reference))


def test_vmap_over_ids_gives_each_samples_gradient():
    machine, ids = fastfm.nn.FactorizationMachine(SIZES, DIM, std=0.5, sparse=True), sample(6)[0]
    parameters = {name: each.detach() for name, each in machine.named_parameters()}
    gradient = torch.func.grad(lambda held, row: torch.func.functional_call(machine, held, row[None]).sum())
    by_sample = torch.func.vmap(gradient, (None, 0))
    (expected,) = torch.autograd.grad(machine(ids)[4], machine.embedding.weight)
    assert_agree(by_sample(parameters, ids)["embedding.embedding.weight"][4], expected.to_dense())
    ids[2, 0] = SIZES[0]  # the next field's first row
    with pytest.raises(IndexError):
        by_sample(parameters, ids)


def test_forward_mode_keeps_its_tangent_without_grad_mode():
    x, tangent = torch.randn(2, 6, 4, DIM)
    with forward_ad.dual_level(), torch.no_grad():
        dual = forward_ad.make_dual(x, tangent)
        assert_agree(*(forward_ad.unpack_dual(ops.fm(dual)).tangent for ops in (fastfm, fastfm.reference)))
