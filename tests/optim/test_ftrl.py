"""FTRL against the algorithm as its paper writes it."""

import pytest
import torch
from torch.testing import assert_close

from fastfm import optim
from tests.optim.tables import ROWS, new_table, random_gradient, run, twin

LAYOUTS = {"sparse": lambda gradient: gradient, "dense": torch.Tensor.to_dense}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_steps_follow_the_paper(device, layout, dtype, tolerance):
    table = torch.zeros(ROWS, 19, dtype=dtype, device=device, requires_grad=True)
    lr, beta, l1, l2 = 0.3, 0.5, 1.0, 0.7
    optimizer = optim.FTRL([table], lr, beta, l1, l2)
    w, z, n = torch.zeros(3, *table.shape, dtype=torch.float64, device=device)
    for _ in range(5):
        gradient = random_gradient(table, 60)
        g = gradient.double().to_dense()
        z, n = z + g - ((n + g * g).sqrt() - n.sqrt()) / lr * w, n + g * g
        w = torch.where(z.abs() <= l1, 0, (z.sign() * l1 - z) / ((beta + n.sqrt()) / lr + l2))
        assert_close(run(optimizer, table, [layout(gradient)]), w.to(dtype), rtol=tolerance, atol=tolerance)
    assert torch.equal(table == 0, w == 0) and 0.2 < (w[n > 0] == 0).double().mean() < 0.8


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_without_penalties_it_is_adagrad_from_any_start(device, layout):
    table = new_table(device)
    other, gradients = twin(table), [layout(random_gradient(table, 60)) for _ in range(2)]
    options = dict(lr=0.1, weight_decay=0.2, maximize=True)
    assert_close(
        run(optim.FTRL([table], beta=0.5, **options), table, gradients),
        run(optim.Adagrad([other], eps=0.5, **options), other, gradients),
    )


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_warm_up_from_a_rate_of_zero_moves_nothing(device, layout):
    table = new_table(device).detach().relu().requires_grad_()
    start, optimizer = table.detach().clone(), optim.FTRL([table], lr=0, l1=0.1)
    assert torch.equal(run(optimizer, table, [layout(random_gradient(table, 60))]), start)
    assert optimizer.state[table]["clipped_z"].isfinite().all()


@pytest.mark.parametrize(("name", "value"), [("beta", 0), ("l1", -1), ("l2", float("nan"))])
def test_bad_options_are_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        optim.FTRL([new_table("cpu")], **{name: value})
