"""hofm, bilinear, afm and cin: their options, sizes past one tile, misuse, and what they never hold."""

import math

import pytest
import torch

import fastfm
from fastfm import reference
from tests.ops.cases import (
    TOLERANCE,
    Inputs,
    assert_near,
    assert_same,
    case,
    check,
    differentiate,
    is_interpreted,
    label,
)
from tests.ops.test_memory import training_peak


@pytest.mark.parametrize(
    ("kind", "shape", "degree"),
    [
        ("stacked", (3, 11, 3), 1),
        ("stacked", (3, 5, 8), 2),
        ("stacked", (19, 39, 16), 3),
        ("tensor", (3, 17, 70), 4),
        ("bags", (3, 13, 5), 6),
        ("tensor", (3, 18, 2), 18),
        ("tensor", (3, 4, 2), 5),
    ],
    ids=label,
)
def test_hofm_of_any_degree(device, kind, shape, degree):
    check(device, case("hofm", kind, shape, degree=degree))


@pytest.mark.parametrize("field", [0, 9, 19])
def test_hofm_loses_nothing_to_one_huge_field(device, field):
    x = torch.rand(2, 20, 4, dtype=torch.float64)
    x[:, field] *= 1e9
    ours, exact = x.float().to(device).requires_grad_(), x.requires_grad_()
    result, expected = fastfm.hofm(ours, 3), reference.hofm(exact, 3)
    (result.sum().cpu() + expected.sum()).backward()
    torch.testing.assert_close(result.cpu().double(), expected, rtol=4e-6, atol=0)
    torch.testing.assert_close(ours.grad.cpu().double(), exact.grad, rtol=4e-6, atol=0)


@pytest.mark.parametrize("per", ["pair", "field", "all"])
@pytest.mark.parametrize("reduce", ["all", "pair", "none"])
def test_every_form_of_bilinear(device, per, reduce):
    check(device, case("bilinear", per=per, reduce=reduce))


@pytest.mark.parametrize(
    ("kind", "shape", "width", "dtype"),
    [
        ("stacked", (2, 39, 16), 16, torch.float32),
        ("bags", (3, 10, 21), 17, torch.float32),
        ("tensor", (3, 6, 65), 33, torch.float32),
        ("tensor", (3, 6, 3), 70, torch.float64),
        ("tensor", (3, 4, 256), 2, torch.float32),
        ("tensor", (2, 4, 64), 64, torch.float32),
        ("tensor", (2, 4, 128), 16, torch.float64),
    ],
    ids=label,
)
def test_afm_of_any_size(device, kind, shape, width, dtype):
    check(device, case("afm", kind, shape, width=width), dtype)


def test_afm_with_several_samples_to_a_program(device, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("fastfm.kernels.gpu.afm"), "_BUSY_WARPS", 2)
    check(device, case("afm", "stacked", (5, 11, 8)))


def test_afm_takes_scores_whose_exponentials_overflow(device):
    def draw(t):
        call = case("afm", "tensor", (3, 11, 8))(t)
        call.arguments["bias"] = call.arguments["bias"] + 2000
        call.arguments["projection"] = call.arguments["projection"].abs()
        del t.leaves["bias"]  # it shifts every score alike, so its gradient is zero
        return call

    check(device, draw, torch.float64, tolerance=1e-9)  # scores in the thousands have that much less to spare


@pytest.mark.filterwarnings("ignore:.*(invalid value|All-NaN).*:RuntimeWarning")  # the interpreter's numpy
def test_afm_keeps_a_nan_to_its_own_sample(device):
    call = case("afm", "tensor")(Inputs(device))
    call.arguments["x"].detach()[2, 3, 1] = math.nan
    assert_same(call().isnan(), (torch.arange(5) == 2)[:, None].expand(5, 8))


@pytest.mark.parametrize(("kind", "dropout"), [("stacked", 0.3), ("tensor", 0.7)])
def test_afm_drops_the_pairs_that_the_reference_does(device, kind, dropout):
    def run(t, *library):
        torch.manual_seed(1)
        return differentiate(case("afm", kind, (4, 11, 8), dropout=dropout)(t)(*library), t)

    expected = run(Inputs(device, torch.float64, rounded_to=torch.float32), reference)
    for name, found in run(Inputs(device)).items():
        assert_near(found, expected[name], TOLERANCE[torch.float32], name)


def test_afm_dropout_follows_torchs_seed(device):
    call = case("afm", "tensor", dropout=0.5)(Inputs(device))
    torch.manual_seed(1)
    first, second = call(), call()
    torch.manual_seed(1)
    assert_same(call(), first)
    assert not torch.equal(second, first)


def test_afm_dropout_keeps_the_mean(device):
    """With all products equal to one, a result is the share of pairs kept, scaled up."""
    batch, pairs, call = 48, math.comb(12, 2), case("afm")(Inputs(device))
    ones = torch.ones(batch, 12, 8, device=device)
    results = call(x=ones, dropout=0.25)[:, 0].detach()
    spread = math.sqrt(0.25 / 0.75 / pairs)
    assert abs(results.mean() - 1) < 4 * spread / math.sqrt(batch)
    assert 0.6 * spread < results.std() < 1.4 * spread
    assert not call(x=ones[:2], dropout=1).any()


@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        ("stacked", (3, 39, 16), {"width": None, "outputs": 20}),
        ("tensor", (5, 5, 8), {"width": None, "bias": False}),
        ("everything", (5, 5, 8), {"width": None}),
        ("stacked", (29, 3, 10), {"width": 70, "outputs": 131}),
        ("tensor", (2, 2, 130), {"width": 256, "outputs": 257}),
        ("tensor", (5, 5, 8), {"width": 0}),
    ],
    ids=label,
)
def test_cin_of_any_size(device, kind, shape, options):
    check(device, case("cin", kind, shape, **options))


def test_cin_with_products_beyond_float16(device):
    x = torch.full((5, 5, 8), 300.0, dtype=torch.float16, device=device)
    weight = x.new_full((3, 5, 5), 2.0**-10).requires_grad_()
    result = fastfm.cin(x, None, weight)
    result.backward(torch.full_like(result, 2.0**-10))
    for found, terms in ((result, 5 * 5), (weight.grad, 5 * 8)):
        assert_near(found, torch.full(found.shape, terms * 300**2 / 2**10), TOLERANCE[torch.float16])


@pytest.mark.parametrize(
    ("op", "trained"),
    [
        *(("afm", name) for name in ("table0", "weight", "bias", "projection")),
        *(("cin", name) for name in ("table0", "hidden", "weight", "bias")),
    ],
)
def test_each_gradient_alone(device, op, trained):
    def draw(t):
        call = case(op)(t)
        t.leaves = {
            name: leaf
            for name, leaf in t.leaves.items()
            if leaf.requires_grad_(name == trained).requires_grad
        }
        return call

    check(device, draw)


@pytest.mark.parametrize(
    ("op", "options", "forbidden"),
    [("afm", {"width": 16}, (190, 16)), ("cin", {"width": 20, "outputs": 4}, (20, 20, 16))],
    ids=["afm", "cin"],
)
def test_products_are_never_held(kernel_device, op, options, forbidden):
    """A sample adds under half of `[P, D]`, which is also `[P, A]`, or of `[F, H, D]`, to a step's peak."""
    small, large = (1, 3) if is_interpreted(kernel_device) else (2**12, 2**14)
    low, high = (
        training_peak(kernel_device, case(op, "stacked", (batch, 20, 16), **options), warm_up=True)
        for batch in (small, large)
    )
    assert 0 < (high - low) / (large - small) < 4 * math.prod(forbidden) / 2


@pytest.mark.parametrize(
    ("op", "changes", "error", "message"),
    [
        ("hofm", {"degree": 0}, ValueError, "degree"),
        ("hofm", {"degree": 2.5}, TypeError, "degree"),
        ("bilinear", {"per": "row"}, ValueError, "per"),
        ("bilinear", {"reduce": "sum"}, ValueError, "reduce"),
        ("bilinear", {"per": "field"}, ValueError, r"weight.*\[5, 8, 8\]"),
        ("afm", {"weight": (6,)}, ValueError, r"weight must be \[A, 8\]"),
        ("afm", {"weight": (0, 8)}, ValueError, r"weight must be \[A, 8\]"),
        ("afm", {"weight": (6, 7)}, ValueError, r"weight.*\[6, 8\]"),
        ("afm", {"bias": (5,)}, ValueError, r"bias.*\[6\]"),
        ("afm", {"projection": (6, 1)}, ValueError, r"projection.*\[6\]"),
        ("afm", {"bias": None}, TypeError, "bias"),
        ("afm", {"dropout": 1.5}, ValueError, "dropout must be a number from 0 to 1"),
        ("afm", {"dropout": math.nan}, ValueError, "dropout must be a number from 0 to 1"),
        ("cin", {"hidden": (4, 4, 8)}, ValueError, r"hidden.*\[5, 4, 8\]"),
        ("cin", {"hidden": None}, ValueError, r"weight.*\[3, 5, 5\]"),
        ("cin", {"weight": (3, 20)}, ValueError, r"weight.*\[3, 5, 4\]"),
        ("cin", {"bias": (4,)}, ValueError, r"bias.*\[3\]"),
    ],
)
def test_misuse_names_the_argument(op, changes, error, message):
    given = {name: torch.zeros(each) if isinstance(each, tuple) else each for name, each in changes.items()}
    with pytest.raises(error, match=message):
        case(op)(Inputs("cpu"))(**given)


@pytest.mark.parametrize(
    ("op", "shape", "options", "reason"),
    [("hofm", (1, 40, 1), {"degree": 33}, "degree is above 32"), ("afm", (1, 2, 257), {}, "wider than 256")],
    ids=["hofm", "afm"],
)
def test_triton_says_what_it_declines(op, shape, options, reason):
    pytest.importorskip("triton")
    with fastfm.backend("triton"), pytest.raises(RuntimeError, match=reason):
        case(op, "tensor", shape, **options)(Inputs("cpu"))()
