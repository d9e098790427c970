"""kmax_pool, conv_topk and kmax_schedule."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastfm
from fastfm import reference
from fastfm.dispatch.backends import backend_for
from tests.conftest import TARGETS, forcing
from tests.ops.cases import (
    KINDS,
    TOLERANCE,
    Inputs,
    Poison,
    assert_same,
    case,
    check,
    is_interpreted,
    label,
    spare_compiling,
)

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # the interpreter's numpy

ORDERS = ["value", "position"]
NAN, INF = math.nan, math.inf
AWKWARD = [
    [1, 1, 1, 1, 1, 1, 1],
    [1, 2, 1, 2, 1, 2, 2],
    [-0.0, 0.0, -0.0, 0.0, -1, 0.0, -0.0],
    [-1, 0.0, -0.0, -2, -0.0, 0.0, 0.0],
    [1, -NAN, INF, NAN, 2, -INF, 3],
    [-NAN, INF, NAN, -NAN, NAN, INF, NAN],
    [-INF, -INF, -INF, -INF, -INF, -INF, -INF],
    [-INF, -INF, -3, -INF, -INF, -INF, NAN],
    [INF, 5, INF, 6, INF, INF, 7],
    [-3, -2, -1, -4, -0.5, -5, -6],
]
DESIGNS = [
    f"{target}-{design}" if design else target
    for target in TARGETS
    for design in (("narrow", "fused", "cudnn") if target.startswith("triton") else (None,))
]


@pytest.fixture(params=DESIGNS)
def conv_device(request, monkeypatch):
    """As `device`, with each of Triton's designs taking every layer that it can, and cuDNN the rest."""
    backend, name, *design = request.param.split("-")
    if design:
        from fastfm.kernels.gpu import conv_topk

        monkeypatch.setattr(conv_topk, "WIDE_DESIGN", "fused" if design == ["fused"] else "cudnn")
        if design != ["narrow"]:
            monkeypatch.setattr(conv_topk, "_is_narrow", lambda *_: False)
    with forcing(f"{backend}-{name}") as device:
        yield device


def best_positions(column, k, order):
    ranked = sorted(range(len(column)), key=lambda i: (0, 0) if math.isnan(column[i]) else (1, -column[i]))
    return ranked[:k] if order == "value" else sorted(ranked[:k])


def assert_selects(select, columns, k, order):
    """`select` maps `[N, H]` to `[N, k]`. The gradient tells which of several equal values it took."""
    positions = torch.tensor([best_positions(column, k, order) for column in columns.tolist()])
    columns = columns.clone().requires_grad_()
    ranks = torch.arange(1, k + 1).to(columns).repeat(len(columns), 1)
    with Poison():
        result = select(columns)
        result.backward(ranks)
    assert_same(result, columns.cpu().gather(1, positions))
    assert_same(columns.grad, torch.zeros_like(columns, device="cpu").scatter(1, positions, ranks.cpu()))


def awkward_columns(device, dtype, height=7):
    columns = torch.full((len(AWKWARD), height), -INF, dtype=torch.float64)
    columns[:, :: height // 7][:, :7] = torch.tensor(AWKWARD, dtype=torch.float64)
    # A cast may drop a NaN's sign, so the signs are set as bits afterwards.
    integer = getattr(torch, f"int{8 * dtype.itemsize}")
    bits, sign = columns.to(dtype).view(integer), torch.iinfo(integer).min
    return torch.where(columns.signbit(), bits | sign, bits & ~sign).view(dtype).to(device)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("dtype", "height", "k"),
    [
        *((dtype, 7, 3) for dtype in TOLERANCE),
        (torch.float32, 7, 1),
        (torch.float32, 7, 7),
        (torch.float32, 39, 19),
        (torch.float32, 300, 5),
        (torch.float64, 140, 70),
    ],
    ids=label,
)
def test_kmax_pool_on_ties_zeros_nans_and_infinities(device, order, dtype, height, k):
    spare_compiling(device, order == "position" and (dtype != torch.float32 or k in (1, 7)))
    columns = awkward_columns(device, dtype, height)
    assert_selects(lambda x: fastfm.kmax_pool(x, k, 1, order=order), columns, k, order)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=label)
def test_reference_on_ties_zeros_nans_and_infinities(order, dtype):
    assert_selects(
        lambda x: reference.kmax_pool(x, 3, 1, order=order), awkward_columns("cpu", dtype), 3, order
    )


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("height", "filters"), [(7, 1), (7, 64), (300, 1)])
def test_conv_topk_on_ties_zeros_nans_and_infinities(conv_device, order, height, filters):
    weight = torch.ones(filters, 1, 1, 1, device=conv_device)

    def select(columns):
        return fastfm.conv_topk(columns.T[None], weight, k=3, order=order)[0, 0].T

    assert_selects(select, awkward_columns(conv_device, torch.float32, height), 3, order)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=label)
def test_kmax_pool_tells_neighbouring_floats_apart(device, dtype):
    info = torch.finfo(dtype)
    steps = torch.tensor([2, 0, 5, 1, 6, 3, 4], dtype=torch.float64)
    columns = torch.stack([1 + steps * info.eps, steps * info.tiny * info.eps])  # near 1, and subnormal
    if dtype == torch.bfloat16 and is_interpreted(device):  # whose cast to float32 garbles subnormals
        columns = columns[:1]
    columns = torch.cat([columns, -columns]).to(dtype).to(device)
    assert_selects(lambda x: fastfm.kmax_pool(x, 3, 1), columns, 3, "value")


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8], ids=label)
def test_kmax_pool_on_integers(device, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x = torch.tensor([[high - 1, low, high, 0, high - 2], [low, low, low + 1, low, low]], dtype=dtype)
    if backend_for(x) == "numba":
        pytest.skip("declined; test_backends.py has that")
    assert fastfm.kmax_pool(x.to(device), 3, 1).tolist() == [[high, high - 1, high - 2], [low + 1, low, low]]


@pytest.mark.parametrize(("shape", "dim"), [((5,), 0), ((5, 8), -2), ((2, 4, 5), -1), ((2, 3, 5, 2, 4), 2)])
def test_kmax_pool_along_any_axis(device, shape, dim):
    x = torch.randn(shape, device=device)
    assert_same(fastfm.kmax_pool(x, 3, dim), x.topk(3, dim).values)


@pytest.mark.parametrize(
    ("shape", "k", "order"),
    [
        ((2, 39, 16), 34, "value"),
        ((2, 100, 3), 65, "value"),
        ((2, 256, 3), 256, "position"),
        ((2, 257, 3), 130, "position"),
        ((1, 3000, 2), 100, "value"),
        ((1, 33_000, 2), 3, "position"),
        ((2, 5, 1030), 3, "value"),
    ],
    ids=label,
)
def test_kmax_pool_on_tall_and_wide_input(device, shape, k, order):
    check(device, case("kmax_pool", "tensor", shape, k=k, order=order), coarse=True)


@pytest.mark.parametrize("height", [256, 257, 2**15 + 1])
def test_last_position_fits_its_dtype(device, height):
    columns = torch.arange(float(height), device=device)[None]
    assert_selects(lambda x: fastfm.kmax_pool(x, 2, 1), columns, 2, "value")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("stacked", {"height": 4, "activation": None, "bias": False}),
        ("stacked", {"height": 7, "k": 5, "activation": "relu", "order": "position"}),
        ("stacked", {"padding": "valid", "filters": 1}),
        ("stacked", {"padding": "full", "k": 7, "order": "position"}),
        ("stacked", {"padding": 4, "height": 2, "k": 6}),
        ("stacked", {"stride": 2, "height": 4, "k": 2}),
        ("stacked", {"stride": 3, "height": 1, "k": 1}),
        ("stacked", {"dilation": 3, "height": 2}),
        ("tensor", {"channels": 3, "filters": 5, "activation": "relu"}),
        ("tensor", {"channels": 2, "padding": "full", "stride": 2, "dilation": 2, "order": "position"}),
    ],
    ids=label,
)
def test_conv_topk_options(conv_device, kind, options):
    check(conv_device, case("conv_topk", kind, **options))
    check(conv_device, case("conv_topk", kind, **options), coarse=True)


@given(data=st.data(), shape=st.tuples(st.integers(1, 5), st.integers(1, 7), st.integers(1, 9)))
def test_conv_topk_of_any_shape_and_options(device, data, shape):
    choices = {
        "height": range(1, 6),
        "filters": range(1, 5),
        "stride": (1, 2, 3),
        "dilation": (1, 2),
        "padding": ("same", "valid", "full", 1, 3),
        "activation": (None, "relu", "tanh"),
        "order": ORDERS,
        "bias": (True, False),
    }
    options = data.draw(
        st.fixed_dictionaries({name: st.sampled_from(each) for name, each in choices.items()})
    )
    kind = data.draw(st.sampled_from(["tensor", "tensor", *KINDS]))
    if kind == "tensor":
        options["channels"] = data.draw(st.integers(1, 4))
    reach = (options["height"] - 1) * options["dilation"]
    zeros = {"same": reach, "valid": 0, "full": 2 * reach, 1: 2, 3: 6}[options["padding"]]
    length = math.ceil((shape[1] + zeros - reach) / options["stride"])
    with pytest.raises(ValueError, match="k must be at most"):
        case("conv_topk", kind, shape, k=max(length, 0) + 1, **options)(Inputs(device))()
    if length > 0:
        k = data.draw(st.integers(1, length))
        check(device, case("conv_topk", kind, shape, k=k, **options), torch.float64)


WIDE = {"padding": "full", "order": "position"}


@pytest.mark.parametrize(
    ("kind", "shape", "options", "dtype"),
    [
        ("stacked", (2, 39, 16), {"filters": 4, "height": 6, "k": 19}, torch.float32),
        ("tensor", (2, 19, 16), {"channels": 4, "filters": 4, "height": 5}, torch.float32),
        ("stacked", (2, 5, 8), {"filters": 64, "height": 7, **WIDE}, torch.float32),
        ("sparse", (2, 5, 8), {"filters": 40}, torch.float32),
        ("tensor", (2, 7, 16), {"channels": 64, "filters": 128, "height": 5, **WIDE}, torch.float32),
        ("tensor", (3, 5, 3), {"channels": 37, "filters": 50, "stride": 2, "dilation": 2}, torch.float32),
        ("tensor", (1, 4, 2), {"channels": 512, "filters": 512, "activation": "relu"}, torch.float32),
        ("tensor", (3, 5, 8), {"channels": 100, "filters": 1}, torch.float32),
        ("tensor", (2, 5, 8), {"channels": 32, "filters": 32}, torch.float64),
        ("tensor", (2, 5, 8), {"channels": 32, "filters": 32}, torch.float16),
        ("tensor", (2, 5, 8), {"channels": 32, "filters": 32, **WIDE}, torch.bfloat16),
        ("stacked", (2, 100, 3), {"k": 70}, torch.float32),
        ("tensor", (1, 3000, 2), {"channels": 2, "k": 80, **WIDE}, torch.float32),
        ("stacked", (2, 3, 530), {}, torch.float32),
    ],
    ids=label,
)
def test_conv_topk_on_wide_and_tall_input(conv_device, kind, shape, options, dtype):
    check(conv_device, case("conv_topk", kind, shape, **options), dtype, coarse=True)


def test_wide_conv_topk_keeps_float32_precision(conv_device):
    """Coarse numbers would survive TF32; these do not."""
    check(conv_device, case("conv_topk", "tensor", (2, 5, 8), channels=32, filters=32))


@pytest.mark.parametrize("filters", [1, 64])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=label)
def test_conv_topk_selects_before_rounding(conv_device, filters, dtype):
    """The three sums are 1, 1 + 2^-14 and 1 + 2^-13, which half precision cannot tell apart."""
    x = torch.tensor([1, 0, 1, 2**-14, 1, 2**-13], dtype=dtype, device=conv_device).requires_grad_()
    weight = x.new_ones(filters, 1, 2, 1)
    fastfm.conv_topk(x.view(1, 6, 1), weight, k=1, stride=2, padding="valid")[0, 0].sum().backward()
    assert x.grad.tolist() == [0, 0, 0, 0, 1, 1]


def test_conv_topk_selects_after_the_bias_and_before_the_activation(conv_device):
    x = torch.tensor([[[1.0], [2.0]]], device=conv_device, requires_grad=True)
    weight, bias = x.new_ones(1, 1, 1, 1), x.new_full((1,), 2.0**30)  # the bias makes a tie in float32
    fastfm.conv_topk(x, weight, bias, k=1).sum().backward()
    assert x.grad.flatten().tolist() == [1, 0]
    x = torch.tensor([-3.0, 1.0, -1.0], device=conv_device).view(1, 3, 1)
    assert fastfm.conv_topk(x, weight, k=2, activation="relu", order="position").flatten().tolist() == [1, 0]


@pytest.mark.parametrize("activation", [None, "relu", "tanh"])
def test_conv_topk_keeps_nan_and_infinity_within_their_windows(conv_device, activation):
    t = Inputs(conv_device, coarse=True)
    call = case("conv_topk", "tensor", k=5, activation=activation)(t)
    x = t.leaves["x"].detach()
    x[0, 0, 0], x[1, 4, 1], x[2, 2, 2], x[3, 1, 3], x[3, 2, 4] = INF, -INF, NAN, 1e4, -1e4
    torch.testing.assert_close(call(), call(reference), equal_nan=True)


def test_tanh_is_accurate_near_zero(device):
    def draw(t):
        call = case("conv_topk", "tensor", bias=False)(t)
        t.leaves["x"].detach().mul_(2**-14)
        return call

    check(device, draw)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((39, 3), (34, 13, 3)),
        ((39, 2), (19, 3)),
        ((10, 3), (8, 3, 3)),
        ((39, 1), (3,)),
        ((2, 3), (1, 1, 1)),
        ((39, 3, 20), (34, 13, 13)),
        ((6, 3, 3, 3), (5, 3, 3)),
        ((2, 2, 3, 5), (2, 2)),
    ],
    ids=label,
)
def test_kmax_schedule(arguments, expected):
    assert fastfm.kmax_schedule(*arguments) == expected


@pytest.mark.parametrize("stride", [1, 2])
def test_a_column_of_nothing_but_padding(conv_device, stride):
    shapes = (2, 0, 4), (3, 1, 2, 1), (3,)
    x, weight, bias = (torch.randn(shape, device=conv_device, requires_grad=True) for shape in shapes)
    result = fastfm.conv_topk(x, weight, bias, k=1, padding=2, stride=stride)
    result.sum().backward()
    assert result.equal(bias[:, None, None].expand(2, 3, 1, 4))
    assert not weight.grad.any() and bias.grad.tolist() == [8, 8, 8]


def test_kmax_pool_keeps_the_sign_of_a_zero(device):
    x = torch.tensor([[-1, -0.0, 0.0, -0.0]], device=device)
    assert fastfm.kmax_pool(x, 3, 1).signbit().tolist() == [[True, False, True]]


def test_a_convolution_of_no_width(conv_device):
    x, weight = torch.ones(2, 5, 0, device=conv_device), torch.ones(3, 1, 2, 1, device=conv_device)
    assert fastfm.conv_topk(x, weight, k=2).shape == (2, 3, 2, 0)
