"""What only a real device shows: races, CUDA graphs and large tables. Also the cost of a step."""

import copy
import warnings

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastfm
from examples import cuda_graph_deepfm
from fastfm import optim
from fastfm.dispatch.backends import backend_for
from fastfm.optim import group
from tests.optim.tables import OURS, coo, new_table, random_gradient, run, twin


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("rule", OURS)
@pytest.mark.parametrize("width", [1, 8, 150])
def test_many_blocks_on_the_same_rows(gpu, rule, width):
    table = new_table(gpu, (20_000, width))
    other = twin(table.cpu())
    gradients = [random_gradient(table, 100_000) for _ in range(3)]
    for gradient in gradients:
        gradient._values().round_()  # whole numbers, whose sum is exact in any order
    run(OURS[rule]([table], lr=0.125), table, gradients)
    run(OURS[rule]([other], lr=0.125), other, [gradient.cpu() for gradient in gradients])
    assert_close(table.cpu(), other)


def test_deterministic_mode_repeats_every_bit(device, deterministic):
    table = new_table(device)
    gradient = random_gradient(table, 100_000 if device.type == "cuda" else 300)
    padding = 2 if backend_for(table) == "triton" else 0  # no other backend's gradients hold any
    blank = coo(table, [0] * padding, torch.full((padding, 8), -0.0))
    results = []
    for each in (twin(table) for _ in range(3)):
        each.grad = gradient.clone()
        norm = optim.clip_grad_norm_(each, 1e9)
        results.append((norm, run(optim.SGD([each], lr=1e-3, weight_decay=1), each, [gradient, blank])))
    assert_close(results[1:], results[:-1], rtol=0, atol=0)
    total = gradient.double().to_dense()
    assert_close(results[0][1], (table - 1e-3 * (total + table * total.any(1, keepdim=True))).float())


def test_a_table_past_2_to_the_31_elements(gpu):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of GPU memory")
    table = torch.zeros(2**28 + 2, 8, dtype=torch.bfloat16, device=gpu, requires_grad=True)
    last = len(table) - 1
    run(optim.Adagrad([table], lr=1), table, [coo(table, [last, 2, last], torch.ones(3, 8))])
    assert_close(table[[1, 2, last - 1, last], 7].tolist(), [0.0, -1.0, 0.0, -1.0], rtol=0.01, atol=0)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_row_outside_the_table_is_refused(backend):
    table = new_table("cpu")
    with fastfm.backend(backend), pytest.raises(IndexError, match="rows -1 to 3, but its table has 50"):
        run(optim.SGD([table]), table, [coo(table, [3, -1], torch.ones(2, 8))])


class LargestAllocation(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        def storages(tree):
            dense = [each for each in tree_leaves(tree) if torch.is_tensor(each) and not each.is_sparse]
            return {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in dense}

        result = function(*args, **(kwargs or {}))
        given = storages((args, kwargs))
        self.size = max([self.size] + [size for at, size in storages(result).items() if at not in given])
        return result


def test_a_step_allocates_nothing_that_grows_with_the_table(device):
    ids, sizes = torch.randint(50, (12, 4), device=device), []
    for rows in (1000, 100_000):
        model = fastfm.nn.FactorizationMachine([rows] * 4, 8, sparse=True, device=device)
        step = cuda_graph_deepfm.training_step(model, optim.Adam(model.parameters()))
        step(ids, torch.ones(12, device=device))
        with LargestAllocation() as largest:
            step(ids, torch.ones(12, device=device))
        sizes.append(largest.size)
    assert sizes[0] == sizes[1] > 0


def test_assigned_settings_reach_the_copy_that_a_graph_reads(monkeypatch):
    table, cpu = new_table("cpu"), torch.device("cpu")
    optimizer = optim.Adam([table], lr=0.5)
    options = optimizer.param_groups[0]
    held = options.settings(cpu)
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.25)
    assert held[0] == 0.125

    monkeypatch.setattr(group, "is_capturing", lambda device: True)
    assert options.settings(cpu) is held
    options.update(lr=2.0)
    assert held[0] == 2
    with pytest.warns(UserWarning, match="capture it again"):
        options["betas"] = (0.5, 0.5)
    with pytest.raises(RuntimeError, match="before capturing"):
        run(optimizer, table, [random_gradient(table)])


@pytest.mark.parametrize("rule", OURS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_replays_count_steps_and_follow_the_scheduler(gpu, rule, dtype):
    start = new_table(gpu, dtype=dtype)
    gradient = random_gradient(start)
    gradient._values().round_()

    def train(wrap):
        table, weight = twin(start), twin(start)
        table.grad, weight.grad = gradient, gradient.to_dense()
        optimizer = OURS[rule]([table, weight], lr=0.25)
        if rule == "adagrad":
            optimizer.param_groups[0]["lr_decay"] = 0.5
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step = wrap(lambda _: optimizer.step() or weight.detach())
        for _ in range(5):
            step(start)
            scheduler.step()
        return table, weight, [optimizer.state[table]["step"]]

    assert_close(train(cuda_graph_deepfm.graphed), train(lambda step: step), rtol=1e-6, atol=1e-6)


def test_a_plain_step_never_waits_for_the_device(gpu):
    model = fastfm.nn.FactorizationMachine([50] * 4, 8, sparse=True, padding_idx=0, device=gpu)
    batch = torch.randint(50, (12, 4), device=gpu), torch.ones(12, device=gpu)
    step = cuda_graph_deepfm.training_step(model, optim.Adam(model.parameters()))
    step(*batch)
    before = copy.deepcopy(model.state_dict())
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        step(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not any(torch.equal(before[name], value) for name, value in model.state_dict().items())


def test_the_deepfm_example_learns():
    with fastfm.backend("torch"):  # whose gradients, like a GPU's, have an entry for each id
        model, losses = cuda_graph_deepfm.train("cpu", capture=False, steps=60)
    assert losses[-5:].mean() < 0.5 < losses[0]
    assert model.embedding.weight.grad._nnz() == cuda_graph_deepfm.BATCH * 8  # one gradient, not two


def test_the_captured_deepfm_follows_the_eager_one(gpu):
    captured, eager = (cuda_graph_deepfm.train(gpu, capture, steps=12)[1] for capture in (True, False))
    assert_close(captured, eager, rtol=1e-3, atol=0)  # Adam magnifies the order of atomic additions
    assert captured[-1] < captured[0] - 0.01
