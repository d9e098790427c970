"""What the ops promise not to allocate, and offsets past 32 bits."""

import gc
import math
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastfm
from fastfm import reference
from tests.ops.cases import (
    OPS,
    TOLERANCE,
    Inputs,
    Kind,
    assert_near,
    case,
    is_interpreted,
    label,
    spare_compiling,
)


class CpuMemory(TorchDispatchMode):
    """Counts the bytes of the storages that torch's ops create, for as long as they live."""

    peak = held = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        def storages(tree):
            tensors = (leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and not leaf.is_sparse)
            return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}

        result = function(*args, **(kwargs or {}))
        given = storages((args, kwargs))
        for address, storage in storages(result).items():
            if address not in given and function is not torch.ops.aten.lift_fresh.default:
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


@contextmanager
def measured(device):
    """Gives the bytes allocated at the block's `peak`, and those still `held` at its end."""
    memory = SimpleNamespace()
    if device.type == "cpu":
        with CpuMemory() as counter:
            yield memory
        memory.peak, memory.held = counter.peak, counter.held
    else:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield memory
        memory.peak = torch.cuda.max_memory_allocated() - before
        memory.held = torch.cuda.memory_allocated() - before


def training_peak(device, draw, warm_up):
    t = Inputs(device)
    call = draw(t)
    if warm_up:  # cuBLAS keeps a workspace from its first call on
        call().sum().backward()
        for leaf in t.leaves.values():
            leaf.grad = None
    with measured(device) as memory:
        call().sum().backward()
    return memory.peak


def test_measure_sees_the_reference_allocate(device):
    call = case("fm", shape=(64, 5, 8))(Inputs(device))
    with measured(device) as memory:
        call(reference).sum()
    assert memory.peak >= 4 * 64 * 5 * 5 * 8 > 10 * memory.held


@pytest.mark.parametrize(
    ("op", "kind", "dim", "options", "forbidden"),
    [
        ("fm", "stacked", 16, {}, (39, 16)),
        ("bi_interaction", "per-field", 16, {}, (39, 16)),
        ("fwfm", "stacked", 16, {}, (39, 39)),
        ("ffm", "stacked", 4, {}, (39, 39)),
        ("ffm", "stacked", 4, {"reduce": "pair"}, (39, 39, 4)),
        ("conv_topk", "stacked", 16, {"filters": 2}, (39, 16)),
    ],
    ids=label,
)
def test_no_large_intermediate(kernel_device, op, kind, dim, options, forbidden):
    """All that a training step allocates is less than the one float32 tensor that fusing does away with."""

    def peak(batch):
        return training_peak(
            kernel_device, case(op, kind, (batch, 39, dim), **options), kernel_device.type == "cuda"
        )

    if is_interpreted(kernel_device):  # too slow for a batch that dwarfs the tables' gradients
        assert peak(2) - peak(1) < 4 * math.prod(forbidden)
    else:
        batch = 2**18 if kernel_device.type == "cuda" else 2**14
        assert peak(batch) < 4 * batch * math.prod(forbidden)


def test_wide_conv_topk_keeps_only_its_result_and_positions(kernel_device):
    call = case("conv_topk", "tensor", (2, 7, 16), channels=64, filters=128, height=5)(Inputs(kernel_device))
    call()
    with measured(kernel_device) as memory:
        result = call()
        gc.collect()  # the interpreter holds a kernel's arguments in reference cycles
    assert 4 * result.numel() <= memory.held <= 5 * result.numel() + 1024


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("count", [1, 5])
def test_tables_are_neither_cast_nor_copied(device, op, count):
    call = case(op, linear=False) if op in ("fm", "fwfm", "ffm") else case(op)
    call = call(Inputs(device))
    tables = [torch.zeros(2**15, 8, device=device) for _ in range(5)]
    if count == 1:
        tables = torch.cat(tables, 1) if op == "ffm" else tables[0]
    x = fastfm.lookup(call.arguments["x"].ids, tables, by_partner=op == "ffm" and count > 1)
    with torch.autocast(device.type, torch.bfloat16):
        call(x=x)
        with measured(device) as memory:
            call(x=x)
    assert memory.peak < 2**15 * 8


def test_per_field_gradients_are_not_copied(device):
    tables = [torch.zeros(2**15, 8, device=device, requires_grad=True) for _ in range(5)]
    result = fastfm.fm(fastfm.lookup(torch.zeros(5, 5, dtype=torch.int64, device=device), tables)).sum()
    with measured(device) as memory:
        result.backward()
    assert memory.peak < 1.1 * sum(table.nbytes for table in tables)


def vast(device, width):
    """Float16 rows past 2^31 elements. On the CPU, pages that nothing touches cost nothing."""
    return torch.empty(2**31 // width + 64, width, dtype=torch.float16, device=device)


@pytest.mark.parametrize("op", OPS)
def test_table_past_2_to_the_31(device, op):
    ours = Inputs(device, torch.float16)
    exact = Inputs("cpu", torch.float64, rounded_to=torch.float16)
    draw = case(
        op, Kind("shared", ids=torch.int32), **({"linear": False} if op in ("fm", "fwfm", "ffm") else {})
    )
    call, expected = draw(ours), draw(exact)(reference)
    expected.sum().backward()
    rows = ours.leaves["table0"].detach()
    table = vast(device, rows.shape[1])
    start = len(table) - len(rows)
    table[start:] = rows
    table.requires_grad_()
    for sparse in (True, False) if device.type == "cuda" else (True,):  # a dense gradient is 8 GiB of zeros
        result = call(x=fastfm.lookup(call.arguments["x"].ids + start, table, sparse=sparse))
        assert_near(result, expected, TOLERANCE[torch.float16])
        (gradient,) = torch.autograd.grad(result.sum(), table)
        gradient = gradient.narrow_copy(0, start, len(rows))
        assert_near(gradient, exact.leaves["table0"].grad, TOLERANCE[torch.float16], "table")


@pytest.mark.parametrize("op", [*OPS[1:], "kmax_pool"])
@pytest.mark.parametrize("axis", [0, 1])
def test_dense_input_past_2_to_the_31(device, op, axis):
    spare_compiling(device, op not in ("fm", "kmax_pool"))
    t = Inputs(device, torch.float16)
    call = case(op, "tensor")(t)
    near = t.leaves["x"]
    strides = list(near.stride())
    strides[axis] = 2**29  # fits 32 bits, but four of them do not
    far = vast(device, 1024).as_strided(near.shape, strides).copy_(near.detach()).requires_grad_()
    result, expected = call(x=far), call()
    assert_near(result, expected, TOLERANCE[torch.float16])
    gradient, wanted = (torch.autograd.grad(y.sum(), x)[0] for y, x in ((result, far), (expected, near)))
    assert_near(gradient, wanted, TOLERANCE[torch.float16], "x")
