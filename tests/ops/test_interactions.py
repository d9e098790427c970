"""fm, bi_interaction, pairwise_dot, fwfm and ffm: their options, large shapes and accuracy."""

import functools
import tracemalloc

import pytest
import torch

import fastfm
from fastfm import reference
from tests.ops.cases import (
    KINDS,
    Call,
    Inputs,
    Kind,
    assert_near,
    case,
    check,
    draw_lookup,
    is_interpreted,
    label,
    spare_compiling,
)


@pytest.mark.parametrize("order", ["triu", "tril"])
@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_pairwise_dot_options(device, order, diagonal, first):
    spare_compiling(device, diagonal == first)
    check(device, case("pairwise_dot", order=order, diagonal=diagonal, first=first))


@pytest.mark.parametrize("options", [{"first": True}, {"first": False, "diagonal": True}], ids=label)
def test_pairwise_dot_of_one_field(device, options):
    check(device, case("pairwise_dot", "tensor", (3, 1, 4), **options))


@pytest.mark.parametrize("reduce", ["all", "pair", "none"])
@pytest.mark.parametrize("kind", [None, Kind(), Kind("by_partner")], ids=["tensor", "rows", "by_partner"])
def test_ffm_reductions_and_table_layouts(device, reduce, kind):
    spare_compiling(device, reduce != "all" and kind != Kind())
    flat = {} if kind and kind.tables == "by_partner" else {"flat": False}
    check(device, case("ffm", kind, reduce=reduce, **flat))


@pytest.mark.parametrize("op", ["dense", "ffm"])
@pytest.mark.parametrize(
    "kind",
    [
        Kind("by_partner", values=True, padding="per_field", frozen_rows=True, bags=True),
        Kind("by_partner", padding=-1, frozen_tables=True, sparse=True),
        Kind("by_partner", sparse="mixed"),
        Kind("by_partner", values=True, bags="jagged"),
        Kind("by_partner", padding=0, bags="jagged", sparse="mixed"),
    ],
    ids=["bags", "partly-frozen", "mixed", "jagged", "jagged-mixed"],
)
def test_by_partner_with_other_options(device, op, kind):
    spare_compiling(device, op == "dense")
    check(device, case(op, kind))


@pytest.mark.parametrize("op", ["fm", "fwfm", "ffm"])
def test_without_the_first_order_term(device, op):
    check(device, case(op, linear=False))


@pytest.mark.parametrize("op", ["fm", "fwfm", "ffm"])
def test_first_order_term_as_a_lookup_of_its_own(device, op):
    spare_compiling(device, op != "fm")

    def draw(t):
        linear = draw_lookup(t, KINDS["everything"], 5, 4, (1,), "linear")[0]
        return Call(op, case(op, linear=False)(t).arguments | {"linear": linear})

    check(device, draw)


def test_first_order_tables_may_differ_in_form_from_the_embeddings(device):
    def draw(t):
        call = case("fm", "shared-padding", linear=False)(t)
        return Call("fm", call.arguments | {"linear": [t.leaf(f"linear{f}", 7) for f in range(5)]})

    check(device, draw)


@pytest.mark.parametrize(
    ("op", "kind", "shape", "options"),
    [
        ("dense", "per-field", (2, 150, 4), {}),
        ("dense", "stacked", (3, 2, 1030), {}),
        ("fm", "stacked", (3, 39, 16), {}),
        ("fm", "stacked", (2, 300, 3), {}),
        ("fm", "values-padding", (3, 3, 1030), {}),
        ("bi_interaction", "tensor", (3, 3, 1030), {}),
        ("pairwise_dot", "stacked", (3, 26, 128), {"order": "tril"}),
        ("pairwise_dot", "tensor", (2, 64, 10), {"diagonal": True}),
        ("pairwise_dot", "stacked", (2, 210, 5), {"order": "tril", "diagonal": True}),
        ("pairwise_dot", "values-padding", (2, 3, 1030), {}),
        ("fwfm", "stacked", (3, 39, 16), {}),
        ("fwfm", "stacked", (2, 210, 5), {}),
        ("fwfm", "tensor", (2, 3, 1030), {}),
        ("ffm", "stacked", (2, 39, 4), {}),
        ("ffm", "shared-padding", (1, 130, 2), {}),
        ("ffm", "tensor", (1, 70, 3), {"reduce": "pair"}),
        ("ffm", "values-padding", (2, 3, 530), {}),
        ("ffm", "stacked", (2, 3, 530), {"reduce": "pair"}),
    ],
    ids=label,
)
def test_many_fields_and_wide_rows(device, op, kind, shape, options):
    """The float32 tolerance also rules out TF32, which torch's default forbids in a matrix product."""
    if is_interpreted(device) and op in ("fm", "fwfm", "ffm"):  # still several tiles, in seconds
        shape = (1, min(shape[1], 70), shape[2])
    check(device, case(op, kind, shape, **options))


@pytest.mark.parametrize("op", ["fm", "bi_interaction"])
@pytest.mark.parametrize("huge", [0, 2, 4])
def test_one_huge_field_costs_no_accuracy(device, op, huge):
    """A raw count beside one-hot fields. Sum-square, and `total - v` in the backward, lose three digits."""
    x = Inputs(device).normal((5, 5, 8))
    x[:, huge] *= 1e5
    ours, exact = x.requires_grad_(), x.detach().double().requires_grad_()
    result, expected = getattr(fastfm, op)(ours), getattr(reference, op)(exact)
    assert_near(result, expected, 1e-6)
    result.sum().backward()
    expected.sum().backward()
    for field in range(5):
        assert_near(ours.grad[:, field], exact.grad[:, field], 1e-6, f"field {field}")


@pytest.mark.parametrize("op", ["fm", "pairwise_dot", "fwfm", "ffm"])
def test_float16_products_may_pass_the_largest_float16(device, op):
    x = torch.zeros(5, 5, 8)
    x[:, 0, :2], x[:, 1, 0], x[:, 1, 1] = 512, 512, -511.5  # 2^18 - (2^18 - 256)
    x = (x[:, :, None].repeat(1, 1, 5, 1) if op == "ffm" else x).to(device, torch.float16)
    weights = [x.new_ones(10)] if op == "fwfm" else []
    assert getattr(fastfm, op)(x, *weights).reshape(5, -1)[:, 0].tolist() == [256] * 5


@pytest.mark.parametrize("op", ["fm", "bi_interaction", "pairwise_dot", "fwfm", "ffm"])
def test_nan_reaches_its_own_sample_only(device, op):
    t = Inputs(device)
    call = case(op, "tensor")(t)
    x = t.leaves["x"]
    x.detach()[2, 1] = torch.nan
    result, expected = call(), call(reference)
    assert torch.equal(result.isnan(), expected.isnan())
    gradient, wanted = (torch.autograd.grad(each.sum(), x)[0] for each in (result, expected))
    assert gradient[2].isnan().any()
    assert_near(gradient[[0, 1, 3, 4]], wanted[[0, 1, 3, 4]], 1e-6)


def test_ffm_ignores_what_a_field_shows_to_itself(device):
    t = Inputs(device)
    call = case("ffm", "tensor")(t)
    x, expected = t.leaves["x"], call()
    x.detach().diagonal(0, 1, 2).fill_(torch.nan)
    result = call()
    assert_near(result, expected, 0)
    assert not torch.autograd.grad(result.sum(), x)[0].diagonal(0, 1, 2).any()


@pytest.mark.parametrize("field", [0, 20, 38])
@pytest.mark.parametrize("factor", [1e5, 1e12])
def test_a_huge_field_among_many_cancels_nothing(device, field, factor):
    x = torch.rand(2, 39, 16)
    x[0, field] *= factor
    found = []
    for library, given in ((fastfm, x.to(device)), (reference, x.double())):
        result = library.fm(given.requires_grad_())
        found.append((result.double().cpu(), torch.autograd.grad(result.sum(), given)[0].double().cpu()))
    torch.testing.assert_close(*found, rtol=1e-6, atol=0)


def test_the_matmul_precision_flag_has_no_say_over_fm(device, request):
    flags = torch.backends.mkldnn.matmul
    request.addfinalizer(functools.partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = "bf16"
    check(device, case("fm", shape=(5, 39, 16)))


@pytest.mark.parametrize("op", ["pairwise_dot", "fwfm"])
@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_thousands_of_fields_cost_no_python_objects_by_pair(op, backend):
    with fastfm.backend(backend):
        check(torch.device("cpu"), case(op, "tensor", (1, 5, 2)))  # compiles
        call = case(op, "stacked", (1, 1500, 2))(Inputs("cpu"))
        tracemalloc.start()
        result = call()
        result.sum().backward()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1500**2 * 4
    assert_near(result, call(reference), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=label)
def test_first_order_weights_may_have_another_dtype(device, dtype):
    x = case("fm", linear=False)(Inputs(device)).arguments["x"]
    weights = torch.randn(len(x.tables[0]), device=device).to(dtype).requires_grad_()
    results = [ops.fm(x, weights.to(each)) for ops, each in ((fastfm, dtype), (reference, torch.float32))]
    assert_near(*results, 1e-6)
    assert_near(*(torch.autograd.grad(result.sum(), weights)[0] for result in results), 0)
