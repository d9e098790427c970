"""Each rule's arithmetic, against torch's optimizers."""

import pytest
import torch
from torch.testing import assert_close

from fastfm import optim
from fastfm.dispatch.backends import backend_for
from tests.optim.tables import OURS, ROWS, RULES, coo, new_table, random_gradient, run, twin

OPTIONS = {
    "sgd": dict(lr=0.1, maximize=True),
    "adagrad": dict(lr=0.1, lr_decay=0.3, initial_accumulator_value=0.2, eps=0.01, maximize=True),
    "adam": dict(lr=0.1, betas=(0.0, 0.8), eps=0.01, maximize=True),
}


def assert_steps_match(rule, table, options, gradients, **tolerance):
    other = twin(table)
    ours, theirs = RULES[rule][0]([table], **options), RULES[rule][1]([other], **options)
    for gradient in gradients:
        assert_close(run(ours, table, [gradient]), run(theirs, other, [gradient]), **tolerance)
    for name, value in theirs.state[other].items():
        assert_close(
            ours.state[table][name].cpu(), torch.as_tensor(value).cpu(), check_dtype=False, **tolerance
        )


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("tuned", [False, True])
def test_sparse_steps_match_torch(device, rule, tuned):
    table = new_table(device)
    gradients = [random_gradient(table, count) for count in (150, 1, 0, 300)]
    assert_steps_match(rule, table, OPTIONS[rule] if tuned else {}, gradients, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("rule", RULES)
def test_float64_keeps_its_digits(device, rule):
    table = new_table(device, dtype=torch.float64)
    gradients = [random_gradient(table) for _ in range(2)]
    assert_steps_match(rule, table, dict(lr=0.1), gradients, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("shape", [(ROWS,), (ROWS, 1), (ROWS, 13), (ROWS, 3, 50)])
def test_any_row_shape(device, shape):
    table = new_table(device, shape)
    assert_steps_match("adam", table, dict(lr=0.1), [random_gradient(table, 70) for _ in range(2)])


@pytest.mark.parametrize("shape", [(8, ROWS), (4, 2, ROWS)])
def test_a_strided_table_and_gradient(device, shape):
    table = torch.randn(shape, device=device).transpose(0, -1).requires_grad_()
    other = table.detach().contiguous().requires_grad_()
    rows = torch.randint(ROWS, (40, 2), device=device)[:, 0]
    table.grad = coo(table, rows, torch.randn(*shape[:-1], 40).transpose(0, -1))
    optim.Adam([table], lr=0.1).step()
    assert_close(table, run(torch.optim.SparseAdam([other], lr=0.1), other, [table.grad]))


def test_a_gradient_that_is_sparse_along_every_axis(device):
    table = new_table(device)
    gradients = [torch.randn_like(table).relu().to_sparse() for _ in range(2)]
    assert_steps_match("adam", table, dict(lr=0.1), gradients)


@pytest.mark.parametrize("width", [8, 150])
def test_rowwise_adagrad_keeps_one_sum_a_row(device, width):
    table = new_table(device, (ROWS, width))
    expected, sums = table.detach().clone(), torch.full((ROWS,), 0.1, device=device)
    optimizer = optim.Adagrad([table], lr=0.1, initial_accumulator_value=0.1, weight_decay=0.5, rowwise=True)
    for _ in range(2):
        gradient = random_gradient(table, 70)
        touched = gradient.to_dense().any(1, keepdim=True)
        total = gradient.to_dense() + 0.5 * expected * touched
        sums += total.square().mean(1)
        expected -= 0.1 * total / sums.sqrt()[:, None]
        assert_close(run(optimizer, table, [gradient]), expected)
    assert_close(optimizer.state[table]["sum"], sums)
    with pytest.raises(ValueError, match="row-wise state needs sparse gradients"):
        run(optimizer, table, [gradient.to_dense()])


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (optim.SGD, torch.optim.SGD, {}),
        (optim.Adagrad, torch.optim.Adagrad, dict(maximize=True)),
        (optim.Adam, torch.optim.Adam, dict(eps=0)),
        (optim.Adam, torch.optim.Adam, dict(eps=0, decoupled_weight_decay=True)),
    ],
)
def test_weight_decay_reaches_touched_rows_only(device, ours, theirs, options):
    table = new_table(device)
    start, touched = table.detach().clone(), [3, 7]
    part = start[touched].requires_grad_()
    gradients = [coo(table, [7, 3, 7], torch.randn(3, 8)) for _ in range(3)]
    options = dict(options, lr=0.1, weight_decay=0.5)
    run(ours([table], **options), table, gradients)
    run(theirs([part], **options), part, [gradient.to_dense()[touched] for gradient in gradients])
    assert_close(table[touched], part)
    assert (table != start).any(1).nonzero().flatten().tolist() == touched


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", dict(momentum=0.9, nesterov=True)),
        ("SGD", dict(momentum=0.9, dampening=0.3, weight_decay=0.1, maximize=True)),
        ("Adagrad", dict(lr_decay=0.1, initial_accumulator_value=0.1, weight_decay=0.1)),
        ("Adam", dict(weight_decay=0.1)),
        ("Adam", dict(weight_decay=0.1, decoupled_weight_decay=True, maximize=True)),
    ],
)
def test_dense_steps_match_torch(device, name, options):
    params = [
        new_table(device),
        new_table(device, ()),
        new_table(device, dtype=torch.float64),
        torch.randn(8, 5, device=device).t().requires_grad_(),
    ]
    others = [twin(param) for param in params]
    ours, theirs = (
        getattr(optim, name)(params, 0.1, **options),
        getattr(torch.optim, name)(others, 0.1, **options),
    )
    for step in range(4):
        for param, other in zip(params[: step + 2], others, strict=False):  # some join late
            param.grad = torch.randn_like(param)
            other.grad = param.grad.clone()
        ours.step()
        theirs.step()
        assert_close(params, others)


@pytest.mark.parametrize("rule", OURS)
def test_a_step_leaves_the_gradient_as_it_was(device, rule):
    table = new_table(device)
    gradient = random_gradient(table).coalesce()
    run(OURS[rule]([table], weight_decay=0.1, maximize=True), table, [gradient])
    assert torch.equal(table.grad._values(), gradient._values())


def test_an_overflow_stays_in_its_row(device):
    table = new_table(device)
    values = torch.ones(4, 8)
    values[1, 0], values[2, 1] = torch.inf, torch.nan
    expected = table.detach() - coo(table, [1, 2, 2, 3], values).to_dense()
    assert_close(
        run(optim.SGD([table], lr=1), table, [coo(table, [1, 2, 2, 3], values)]), expected, equal_nan=True
    )


@pytest.mark.parametrize("rule", OURS)
def test_a_gradient_of_negative_zeros_moves_nothing(device, rule):
    table = new_table(device)
    if backend_for(table) != "triton":
        pytest.skip("only Triton's gradients hold padding")
    optimizer = OURS[rule]([table], lr=0.1, weight_decay=0.1)
    start = run(optimizer, table, [coo(table, [0, 5], torch.randn(2, 8))]).clone()
    assert torch.equal(run(optimizer, table, [coo(table, [0, 5, 0], torch.full((3, 8), -0.0))]), start)

    # Accumulated with a batch that touches row 5; a true zero there still counts as a touch.
    values = torch.tensor([-0.0, 0.0, -0.0])[:, None].expand(3, 8)
    moved = run(optimizer, table, [coo(table, [0, 5, 0], values)]) != start
    assert moved.any(1).nonzero().flatten().tolist() == [5]


def test_padding_that_lost_its_sign_to_coalescing_moves_nothing(device):
    """DDP and accumulation coalesce. The CPU's own gradients hold no padding, so there a zero is a touch."""
    table = new_table(device)
    start = table.detach().clone()
    run(optim.SGD([table], lr=0.1, weight_decay=1), table, [coo(table, [0, 5], torch.zeros(2, 8))])
    expected = [0, 5] if table.is_cpu and backend_for(table) != "triton" else [5]
    assert (table != start).any(1).nonzero().flatten().tolist() == expected


@pytest.mark.parametrize("rule", OURS)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_between_forward_and_backward_is_noticed(device, rule, sparse, dtype):
    table = new_table(device, dtype=dtype)
    loss, gradient = table.square().sum(), random_gradient(table)
    run(OURS[rule]([table]), table, [gradient if sparse else gradient.to_dense()])
    table.grad = None
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_table_resized_under_its_optimizer_is_refused(device):
    table = new_table(device)
    optimizer = optim.Adam([table])
    run(optimizer, table, [random_gradient(table)])
    table.data = torch.zeros(2 * ROWS, 8, device=device)
    with pytest.raises(ValueError, match=r"now has shape \[100, 8\]"):
        run(optimizer, table, [random_gradient(table)])
