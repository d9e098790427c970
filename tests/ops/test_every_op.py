"""What holds for every op: each kind of input, dtype and memory layout."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import fastfm
from fastfm import reference
from tests.ops.cases import (
    EVERY_OP,
    KINDS,
    ON_TENSORS,
    OPS,
    TOLERANCE,
    Inputs,
    Kind,
    Poison,
    assert_near,
    assert_same,
    case,
    check,
    differentiate,
    is_interpreted,
    label,
    spare_compiling,
)

LOOKUPS = [
    (op, kind)
    for op in OPS
    for kind in KINDS
    if kind != "tensor" and (op in OPS[:2] or kind != "jagged-everything")
]
EVERYTHING = [(op, "everything") for op in OPS] + [("kmax_pool", "tensor"), ("fm", "jagged")]


@pytest.mark.parametrize(
    ("op", "kind"), [*ON_TENSORS, *LOOKUPS, ("kmax_pool", "tensor"), ("kmax_pool", "bags")]
)
def test_matches_reference(device, op, kind):
    spare_compiling(
        device,
        op not in ("dense", "fm") and kind not in ("tensor", "stacked", "per-field", "bags", "everything"),
    )
    check(device, case(op, kind))


@pytest.mark.parametrize(("op", "kind"), EVERY_OP)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=label)
def test_half_precision(device, op, kind, dtype):
    check(device, case(op, kind), dtype)


@pytest.mark.parametrize(
    ("op", "kind", "dtype"),
    [
        ("fm", "tensor", torch.bfloat16),
        ("pairwise_dot", "tensor", torch.float16),
        ("ffm", "tensor", torch.float16),
        ("conv_topk", "tensor", torch.bfloat16),
        ("dense", "everything", torch.float16),
        ("fwfm", "everything", torch.bfloat16),
        ("dense", "jagged-everything", torch.bfloat16),
    ],
    ids=label,
)
def test_half_precision_on_other_inputs(device, op, kind, dtype):
    check(device, case(op, kind), dtype)


@pytest.mark.parametrize(
    ("op", "kind"),
    [(op, "bags" if op in ("dense", "fm") else "stacked") for op in OPS] + [("kmax_pool", "tensor")],
)
def test_float64_and_gradcheck(device, op, kind):
    check(device, case(op, kind), torch.float64)
    t = Inputs(device, torch.float64)
    call = case(op, kind)(t)
    # gradcheck perturbs the leaves in place, and the call holds them. Atomics add in any order.
    assert torch.autograd.gradcheck(
        lambda *_: call(),
        tuple(t.leaves.values()),
        fast_mode=True,
        nondet_tol=1e-12,
        check_undefined_grad=False,
        check_batched_grad=False,
    )


kinds = st.builds(
    Kind,
    tables=st.sampled_from(["stacked", "shared", "per_field", "repeated"]),
    values=st.booleans(),
    padding=st.sampled_from([None, 0, -1, 100, "per_field"]),
    frozen_rows=st.booleans(),
    frozen_tables=st.booleans(),
    bags=st.sampled_from([False, True, "jagged"]),
    sparse=st.sampled_from([False, True, "mixed"]),
    ids=st.sampled_from([torch.int64, torch.int32, torch.int16, torch.int8]),
)


@pytest.mark.parametrize(
    "ops", [("dense", "fm", "bi_interaction"), ("pairwise_dot", "fwfm", "ffm")], ids=label
)
@given(data=st.data(), kind=kinds, shape=st.tuples(st.integers(1, 9), st.integers(2, 7), st.integers(1, 20)))
def test_any_lookup_of_any_shape(device, ops, data, kind, shape):
    check(device, case(data.draw(st.sampled_from(ops)), kind, shape), torch.float64)


@pytest.mark.parametrize(("op", "kind"), EVERYTHING + ON_TENSORS)
def test_no_samples(device, op, kind):
    check(device, case(op, kind, (0, 5, 8)))


@pytest.mark.parametrize(("op", "kind"), EVERY_OP)
def test_one_of_everything(device, op, kind):
    check(device, case(op, kind, (1, 1, 1)))


@pytest.mark.parametrize(("op", "kind"), [*ON_TENSORS[:-1], ("dense", "stacked"), ("kmax_pool", "tensor")])
def test_no_width(device, op, kind):
    check(device, case(op, kind, (5, 5, 0)))


@pytest.mark.parametrize("op", OPS[1:-1])
def test_no_fields(device, op):
    check(device, case(op, "tensor", (5, 0, 8)))


@pytest.mark.parametrize(("op", "kind"), EVERY_OP)
def test_many_blocks_of_samples(device, op, kind):
    batch = (35 if op in ("pairwise_dot", "fwfm", "ffm") else 131) if is_interpreted(device) else 20_011
    check(device, case(op, kind, (batch, 5, 8)), coarse=op == "conv_topk", tolerance=2e-5)


def reversed_axes(tensor):
    axes = list(reversed(range(tensor.ndim)))
    return tensor.permute(axes).contiguous().permute(axes)


def spaced(tensor, step):
    """A view that starts off 16-byte alignment, in memory that is otherwise full of a bad id or NaN."""
    *outer, last = tensor.shape
    memory = tensor.new_full((*outer, last * step + 3), torch.nan if tensor.is_floating_point() else 99)
    return memory[..., 1 : 1 + last * step : step].copy_(tensor)


@pytest.mark.parametrize(("op", "kind"), [*EVERYTHING, *ON_TENSORS, ("fm", "stacked"), ("ffm", "stacked")])
def test_any_strides(device, op, kind):
    """Inputs and the incoming gradient. Per-field tables each lie differently."""
    spare_compiling(device, op not in ("dense", "fm") and kind != "tensor")
    views = itertools.cycle([lambda x: spaced(x, 2), reversed_axes, lambda x: spaced(x, 1)])
    check(device, case(op, kind), view=lambda tensor: next(views)(tensor))


@pytest.mark.parametrize(("op", "kind"), EVERY_OP)
@pytest.mark.parametrize(
    "loss",
    [
        lambda y: y.sum(),
        lambda y: torch.cat([y.reshape(5, -1), y.new_ones(5, 3)], 1).cumsum(0).mul(0.5).sum(),
    ],
    ids=["sum", "cat"],
)
def test_broadcast_and_strided_gradients(device, op, kind, loss):
    ours, exact = Inputs(device), Inputs("cpu", torch.float64, rounded_to=torch.float32)
    loss(case(op, kind)(ours)()).backward()
    loss(case(op, kind)(exact)(reference)).backward()
    for name, leaf in ours.leaves.items():
        assert_near(leaf.grad, exact.leaves[name].grad, TOLERANCE[torch.float32], name)


@pytest.mark.parametrize(("op", "kind"), EVERY_OP)
def test_inference_gives_the_same_result(device, op, kind):
    call = case(op, kind)(Inputs(device))
    with torch.inference_mode(), Poison():
        result = call()
    assert not result.requires_grad
    assert_near(result, call(), 1e-6)


@pytest.mark.parametrize(
    ("op", "kind", "trained"),
    [
        ("fm", "bags", "table's values"),
        ("fm", "stacked", "linear0"),
        ("pairwise_dot", "stacked", "first"),
        ("fwfm", "stacked", "pair_weight"),
        ("ffm", "stacked", "linear0"),
        ("ffm", "bags", "table's values"),
        ("conv_topk", "stacked", "table0"),
        ("conv_topk", "stacked", "weight"),
        ("conv_topk", "stacked", "bias"),
    ],
)
def test_one_gradient_alone(device, op, kind, trained):
    spare_compiling(device, op in ("pairwise_dot", "ffm"))

    def draw(t):
        call = case(op, kind)(t)
        for name in set(t.leaves) - {trained}:
            t.leaves.pop(name).requires_grad_(False)
        return call

    check(device, draw)


@pytest.mark.parametrize(("op", "kind"), EVERY_OP)
def test_backward_overwrites_nothing_and_can_run_again(device, op, kind):
    t = Inputs(device)
    result = case(op, kind)(t)()
    grad = t.normal(result.shape)
    tensors = [result, grad, *t.leaves.values()]
    copies = [tensor.detach().clone() for tensor in tensors]
    once, again = (torch.autograd.grad(result, tensors[2:], grad, retain_graph=True) for _ in range(2))
    for first, second in zip(once, again, strict=True):
        assert_near(second, first, 1e-6)
    for tensor, copy in zip(tensors, copies, strict=True):
        assert_same(tensor, copy)


@pytest.mark.parametrize(
    ("op", "kind"), [*EVERY_OP, ("fm", "everything"), ("dense", "sparse"), ("fm", "jagged")]
)
def test_second_derivatives(device, op, kind):
    def penalty_gradients(t, *library):
        result, leaves = case(op, kind)(t)(*library), list(t.leaves.values())
        slopes = torch.autograd.grad(result.sin().sum(), leaves, create_graph=True)
        return differentiate(sum(slope.to_dense().square().sum() for slope in slopes), t)

    expected = penalty_gradients(Inputs("cpu", torch.float64), reference)
    for name, found in penalty_gradients(Inputs(device, torch.float64)).items():
        assert_near(found, expected[name], 1e-10, name)


def test_wrapped_and_batched_gradients(device):
    t = Inputs(device)
    result, table = case("fm")(t)(), t.leaves["table0"]
    grads = torch.eye(5, device=device)
    each = torch.stack([torch.autograd.grad(result, table, grad, retain_graph=True)[0] for grad in grads])
    assert_near(torch.autograd.grad(result, table, grads, True, is_grads_batched=True)[0], each, 1e-6)
    assert_near(torch.autograd.grad(result, table, AsyncCollectiveTensor(grads[2]))[0] + 0, each[2], 1e-6)


def test_second_derivative_counts_a_derived_operand_once(device):
    x = torch.randn(5, 5, 8, device=device, requires_grad=True)
    found, expected = (
        torch.autograd.grad(ops.pairwise_dot(x, first=x.sum(1)).sum(), x, create_graph=True)[0]
        for ops in (fastfm, reference)
    )
    assert_near(found, expected, TOLERANCE[torch.float32])


def test_table_changed_before_the_backward_is_refused(kernel_device):
    """The kernels read it again. Plain PyTorch keeps the rows that it read."""
    t = Inputs(kernel_device)
    result = case("fm")(t)()
    t.leaves["table0"].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize(("op", "kind"), EVERY_OP)
def test_autocast(device, op, kind):
    lowered = op in ("pairwise_dot", "fwfm", "bilinear", "cin", "conv_topk")
    ours = Inputs(device, rounded_to=torch.bfloat16)
    exact = Inputs("cpu", torch.float64, rounded_to=torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        result = case(op, kind)(ours)()
    assert result.dtype == (torch.bfloat16 if lowered else torch.float32)
    actual = differentiate(result, ours)
    for name, expected in differentiate(case(op, kind)(exact)(reference), exact).items():
        assert name == "result" or actual[name].dtype == torch.float32
        assert_near(actual[name], expected, TOLERANCE[result.dtype], name)


@pytest.mark.parametrize(("op", "name"), [("pairwise_dot", "first"), ("conv_topk", "x"), ("fwfm", "x")])
def test_autocast_takes_the_output_of_an_autocast_layer(device, op, name):
    t = Inputs(device, rounded_to=torch.bfloat16)
    call = case(op, "tensor")(t)
    with torch.autocast(device.type, torch.bfloat16):
        result = call(**{name: call.arguments[name].bfloat16()})
    grad = t.normal(result.shape, mean=0.5)
    actual = differentiate(result, t, grad)
    for part, expected in differentiate(call(reference), t, grad).items():
        assert_near(actual[part], expected, TOLERANCE[torch.bfloat16], part)


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("op", "kind", "options"),
    [
        *((op, kind, {}) for op, kind in EVERY_OP),
        ("fm", "everything", {}),
        ("dense", "jagged", {}),
        ("conv_topk", "tensor", {"channels": 32, "filters": 32}),
    ],
    ids=label,
)
def test_deterministic_runs_are_bit_identical(device, deterministic, op, kind, options):
    check(device, case(op, kind, **options), coarse=bool(options))
    draw = case(op, kind, (8191 if device.type == "cuda" else 5, 5, 8), **options)
    first, second = (differentiate(draw(t)(), t) for t in (Inputs(device), Inputs(device)))
    for name in first:
        assert_same(second[name], first[name])
