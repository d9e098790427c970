"""On a GPU, like tables share the launches of a sparse step."""

from functools import partial

import pytest
import torch

import fastfm
from fastfm import optim
from tests.conftest import TARGETS, forcing

launch = pytest.importorskip("fastfm.kernels.gpu.launch")


@pytest.fixture(params=TARGETS[-1:])
def device(request):
    with forcing(request.param) as device:
        yield device


@pytest.fixture
def launches(monkeypatch):
    seen, call = [], launch.Kernel.__call__

    def counted(kernel, *arguments, **options):
        seen.append(kernel)
        call(kernel, *arguments, **options)

    monkeypatch.setattr(launch.Kernel, "__call__", counted)
    return seen


def give_gradients(tables, seed, count=150):
    """Small whole numbers, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(seed)
    for table in tables:
        rows = torch.randint(len(table), (1, count), generator=generator)
        values = torch.randint(-2, 3, (count, table.shape[1]), generator=generator).to(table.dtype)
        table.grad = torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=True).to(
            table.device
        )


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (optim.SGD, torch.float32),
        (optim.Adam, torch.float32),
        (optim.FTRL, torch.float64),
        (partial(optim.Adagrad, rowwise=True), torch.bfloat16),
    ],
)
def test_three_launches_do_what_each_table_would_alone(device, launches, make, dtype):
    together = [torch.randn(rows, 16).to(device, dtype).requires_grad_() for rows in (3, 200, 40)]
    alone = [table.detach().clone().requires_grad_() for table in together]
    shared, separate = make(together, lr=0.1), [make([table], lr=0.1) for table in alone]
    for seed in range(3):
        give_gradients(together, seed)
        give_gradients(alone, seed)
        if seed == 0:  # so that the step counts differ
            together[1].grad = alone[1].grad = None
        launches.clear()
        shared.step()
        assert len(launches) == 3
        for optimizer in separate:
            optimizer.step()
    torch.testing.assert_close(together, alone, rtol=0, atol=0)


def test_unlike_tables_and_views_of_one_storage_take_turns(device, launches):
    def stepped():
        stack, spare = torch.zeros(40, 16, device=device), torch.zeros(20 * 16 + 1, device=device)
        others = spare[1:].view(20, 16), torch.zeros(20, 4, device=device), torch.zeros(20, 16, device=device)
        tables = [table.requires_grad_() for table in (stack[:20], stack[20:], *others)]
        give_gradients(tables, 0)
        optim.SGD([{"params": tables[:-1]}, {"params": tables[-1:], "lr": 2.0}], lr=0.5).step()
        return tables

    found = stepped()
    assert len(launches) == 3 * 5
    with fastfm.backend("torch"):
        torch.testing.assert_close(found, stepped())
