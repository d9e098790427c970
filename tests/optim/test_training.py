"""The optimizers inside a training loop: lookups, schedulers, checkpoints, scaling and clipping."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastfm
from fastfm import optim, reference
from tests.optim.tables import OURS, RULES, coo, new_table, random_gradient, run, twin

SIZES = (7, 3, 20, 5)


def batch(device, size=12):
    return torch.stack([torch.randint(rows, (size,)) for rows in SIZES], 1).to(device)


def new_model(device, **options):
    return fastfm.nn.FactorizationMachine(SIZES, 8, sparse=True, std=0.3, device=device, **options)


def loss_of(model, ids):
    return (model(ids).float() - 1).square().mean()


def train(model, optimizer, batches):
    for ids in batches:
        optimizer.zero_grad()
        loss_of(model, ids).backward()
        optimizer.step()
    return list(model.parameters())


def test_one_optimizer_does_what_adam_and_sparse_adam_do_together(device):
    model = new_model(device)
    other = copy.deepcopy(model)

    def groups(model):
        return [{"params": [model.embedding.weight], "lr": 0.02}, {"params": [model.linear.weight]}]

    ours = [optim.Adam([*groups(model), {"params": [model.bias]}], lr=0.1)]
    theirs = [torch.optim.SparseAdam(groups(other), lr=0.1), torch.optim.Adam([other.bias], lr=0.1)]
    schedulers = [torch.optim.lr_scheduler.CyclicLR(each, 0.01, 0.1, 2) for each in ours + theirs]
    for _ in range(3):
        ids = batch(device)
        for each in (model, other):
            each.zero_grad()
            loss_of(each, ids).backward()
        for each in ours + theirs + schedulers:
            each.step()
        assert_close(model.state_dict(), other.state_dict())


OPS = {
    "fm": lambda ops, x, linear: ops.fm(x, linear),
    "bi_interaction": lambda ops, x, linear: ops.bi_interaction(x),
    "pairwise_dot": lambda ops, x, linear: ops.pairwise_dot(x),
    "fwfm": lambda ops, x, linear: ops.fwfm(x, torch.arange(6.0, device=x.device), linear),
    "ffm": lambda ops, x, linear: ops.ffm(x, linear),
    "conv_topk": lambda ops, x, linear: ops.conv_topk(x, torch.ones(1, 1, 2, 1, device=x.device), k=2),
}


@pytest.mark.parametrize("op", OPS)
def test_every_op_trains_sparse_tables(device, op):
    tables = [new_table(device, (sum(SIZES), 8)), new_table(device, (sum(SIZES), 1))]
    others, ids = [twin(table) for table in tables], batch(device)
    for ops, (table, linear), sparse in ((fastfm, tables, True), (reference, others, False)):
        OPS[op](ops, fastfm.lookup(ids, table, field_sizes=SIZES, sparse=sparse), linear).sum().backward()
    assert all(table.grad is None or table.grad.is_sparse for table in tables)
    optim.Adagrad(tables, lr=0.1, initial_accumulator_value=1).step()
    torch.optim.Adagrad(others, lr=0.1, initial_accumulator_value=1).step()
    assert_close(tables, others)


@pytest.mark.parametrize("rule", ["adam", "rowwise"])
def test_padding_never_moves_a_row(device, rule):
    model = new_model(device, padding_idx=-1)
    optimizer = OURS[rule](model.parameters(), lr=0.1, weight_decay=0.1)
    train(model, optimizer, [torch.zeros(2, 4, dtype=torch.int64, device=device)])  # row 0 gains momentum
    nothing = torch.full((2, 4), -1, device=device)
    some = torch.tensor([[-1, 1, 1, -1]] * 2, device=device)
    for parts, touched in (([nothing], []), ([some], [8, 11]), ([nothing, some], [8, 11])):
        before = copy.deepcopy(model)
        optimizer.zero_grad()
        for ids in parts:
            loss_of(model, ids).backward()
        optimizer.step()
        for table, start in ((model.embedding, before.embedding), (model.linear, before.linear)):
            assert (table.weight != start.weight).any(1).nonzero().flatten().tolist() == touched


def test_accumulated_gradients_equal_the_joined_batch(device):
    model, ids = new_model(device), batch(device)
    other = copy.deepcopy(model)
    optimizer = optim.Adam(model.parameters(), lr=0.1)
    train(model, optimizer, [ids])
    optimizer.zero_grad(set_to_none=False)
    for part in ids.chunk(2):
        (loss_of(model, part) / 2).backward()
    optimizer.step()
    assert_close(list(model.parameters()), train(other, optim.Adam(other.parameters(), lr=0.1), [ids, ids]))


def test_grad_scaler_unscales_and_skips_an_overflow(device):
    model, ids = new_model(device), batch(device)
    other = copy.deepcopy(model)
    optimizer, scaler = optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler(device.type, 1024.0)
    for overflows in (True, False):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, ids)).backward()
        if overflows:
            model.linear.weight.grad._values()[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    assert_close(list(model.parameters()), train(other, torch.optim.SGD(other.parameters(), lr=0.1), [ids]))


def test_a_closure_and_a_tensor_learning_rate(device):
    table = new_table(device)
    start, gradient, lr = table.detach().clone(), random_gradient(table), torch.tensor(1.0, device=device)
    optimizer = optim.SGD([table], lr=lr)

    def closure():
        table.grad = gradient
        return torch.is_grad_enabled()

    assert optimizer.step(closure) is True
    lr.fill_(0.5)
    optimizer.step()
    assert_close(table, start - 1.5 * gradient.to_dense())


def test_groups_edited_by_hand(device):
    table = new_table(device)
    start, gradient = table.detach().clone(), random_gradient(table)
    optimizer = optim.SGD([table], lr=1)
    run(optimizer, table, [gradient])
    optimizer.param_groups[0] |= {"lr": 0.5}
    optimizer.step()
    optimizer.param_groups = [{"params": [table], "lr": 0.25}]
    optimizer.step()
    assert_close(table, start - 1.75 * gradient.to_dense(), rtol=1e-5, atol=1e-5)


def test_a_compiled_step(device):
    table = new_table(device)
    other, gradient = twin(table), random_gradient(table)
    table.grad = gradient
    torch.compile(optim.Adam([table], lr=0.1).step, backend="eager")()
    assert_close(table, run(torch.optim.SparseAdam([other], lr=0.1), other, [gradient]))


@pytest.mark.parametrize("rule", OURS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_repeats_the_original(device, rule, dtype):
    def steps(optimizer, gradients):
        table, weight = optimizer.param_groups[0]["params"]
        for gradient in gradients:
            weight.grad = gradient.to_dense()
            run(optimizer, table, [gradient])
        return table, weight

    params = [new_table(device, dtype=dtype) for _ in range(2)]
    gradients = [random_gradient(params[0], 40).coalesce() for _ in range(3)]
    optimizer = OURS[rule](params, lr=0.01)
    resumed = OURS[rule]([twin(param) for param in steps(optimizer, gradients[:2])], lr=5)
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True))
    assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    copied = copy.deepcopy(optimizer)
    expected = steps(optimizer, gradients[2:])
    for each in (resumed, copied):
        assert_close(steps(each, gradients[2:]), expected, rtol=0, atol=0)


@pytest.mark.parametrize("rule", RULES)
def test_resuming_from_torchs_optimizer(device, rule):
    other = new_table(device)
    gradients = [random_gradient(other, 40) for _ in range(3)]
    theirs = RULES[rule][1]([other], lr=0.1)
    table = twin(run(theirs, other, gradients[:2]))
    ours = RULES[rule][0]([table])
    ours.load_state_dict(theirs.state_dict())
    assert_close(run(ours, table, gradients[2:]), run(theirs, other, gradients[2:]))


def test_state_holds_moments_and_the_step_alone(device):
    table = new_table(device)
    optimizer = optim.Adam([table])
    run(optimizer, table, [random_gradient(table)])
    assert set(optimizer.state_dict()["state"][0]) == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize("rule", OURS)
@pytest.mark.parametrize("sparse", [True, False])
def test_small_updates_to_bfloat16_add_up(device, rule, sparse):
    table = torch.ones(64, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    exact = torch.ones(64, 64, device=device, requires_grad=True)
    for each in (table, exact):  # an update is at most a quarter of bfloat16's spacing below 1
        gradient = coo(each, range(64), torch.ones(64, 64))
        run(OURS[rule]([each], lr=2**-10), each, [gradient if sparse else gradient.to_dense()] * 8)
    assert_close((1 - table.float()).mean(), (1 - exact).mean(), rtol=0.05, atol=0)
    # With the same noise at every step, three quarters would never move and the rest would race.
    assert (table == 1).float().mean() < 0.4


def test_bfloat16_duplicates_add_up_in_float32(device):
    table = torch.zeros(50, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    values = torch.ones(513, 8)
    values[-1, :2] = torch.tensor([torch.nan, -torch.inf])
    expected = torch.zeros_like(table)
    expected[4], expected[5] = -512, -values[-1]
    run(optim.SGD([table], lr=1), table, [coo(table, [4] * 512 + [5], values)])
    assert_close(table, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("norm_type", [1, 2, "inf"])
@pytest.mark.parametrize("max_norm", [0.5, 1e6])
def test_clipping_counts_a_sparse_gradient_as_its_dense_form(device, norm_type, max_norm):
    params = [new_table(device) for _ in range(4)]
    others = [twin(param) for param in params]
    gradients = [random_gradient(params[0]), random_gradient(params[0], 0), torch.randn_like(params[0])]
    for param, other, gradient in zip(params, others, gradients, strict=False):
        param.grad, other.grad = gradient, gradient.to_dense().clone()
    norm = optim.clip_grad_norm_(iter(params), max_norm, norm_type)
    assert_close(norm, nn.utils.clip_grad_norm_(others, max_norm, norm_type))
    assert params[0].grad.is_sparse
    assert_close([param.grad.to_dense() for param in params[:3]], [other.grad for other in others[:3]])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("through_lookups", [False, True])
def test_clipping_scales_gradients_that_share_memory_once(device, sparse, through_lookups):
    tables = [nn.Embedding(9, 4, sparse=sparse, device=device) for _ in range(2)]
    shifts = [torch.zeros(24, device=device, requires_grad=True) for _ in range(2)]
    ids, params = torch.randint(9, (6, 1), device=device), [table.weight for table in tables] + shifts
    rows = [fastfm.lookup(ids, table).dense() if through_lookups else table(ids) for table in tables]
    (rows[0] + rows[1] + shifts[0].view(6, 1, 4) + shifts[1].view(6, 1, 4)).square().sum().backward()
    before = [param.grad.to_dense().clone() for param in params]
    norm = optim.clip_grad_norm_([*params, params[0]], 1.0)
    assert_close(norm, nn.utils.get_total_norm(before))
    assert_close([param.grad.to_dense() for param in params], [each / norm for each in before])


def test_clipping_reports_an_overflow(device):
    table = new_table(device)
    table.grad = coo(table, [1], torch.full((1, 8), torch.inf))
    with pytest.raises(RuntimeError, match="non-finite"):
        optim.clip_grad_norm_(table, 1, error_if_nonfinite=True)


@pytest.mark.parametrize(
    ("dtype", "options", "error", "message"),
    [
        (torch.float16, {}, TypeError, "got float16"),
        (torch.float32, dict(momentum=0.9), ValueError, "parameter group with momentum=0"),
    ],
)
def test_a_refused_table_leaves_every_parameter_as_it_was(dtype, options, error, message):
    weight, table = new_table("cpu"), new_table("cpu", dtype=dtype)
    start, weight.grad = weight.detach().clone(), torch.ones_like(weight)
    with pytest.raises(error, match=message):
        run(
            optim.SGD([{"params": [weight]}, {"params": [table]}], **options), table, [random_gradient(table)]
        )
    assert torch.equal(weight, start)


@pytest.mark.parametrize(
    "options",
    [dict(lr=-1), dict(lr=torch.ones(2)), dict(eps=torch.nan), dict(betas=(0.9, 1)), dict(amsgrad=True)],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        optim.Adam([{"params": [new_table("cpu")], **options}])


def test_state_of_another_shape_is_refused():
    small = new_table("cpu", (10, 8))
    optimizer = optim.Adam([small])
    run(optimizer, small, [random_gradient(small)])
    with pytest.raises(ValueError, match=r"exp_avg must have its parameter's shape, \[50, 8\]"):
        optim.Adam([new_table("cpu")]).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize(
    ("saver", "loader"), [(optim.Adagrad, optim.Adam), (optim.Adam, optim.SGD), (optim.SGD, optim.Adagrad)]
)
def test_another_rules_state_is_refused(saver, loader):
    weight = torch.ones(3, requires_grad=True)
    optimizer = loader([weight], lr=0.5)
    with pytest.raises(ValueError, match=f"another optimizer than {loader.__name__}"):
        optimizer.load_state_dict(saver([weight]).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.5
