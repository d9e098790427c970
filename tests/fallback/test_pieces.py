"""The paths that only a large batch takes, reached here by shrinking the limits."""

import functools

import pytest
import torch

import fastfm
from fastfm import pieces, reference
from fastfm.fallback import fm
from tests.ops.cases import OPS, Kind, case, check

CPU = torch.device("cpu")


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(pieces, "CPU_ELEMENTS", 40)
    monkeypatch.setattr(fm, "_SMALL", 0)


@pytest.mark.parametrize("batch", [0, 1, 7, 100_003])
@pytest.mark.parametrize("size", [0, 1, 624, 2**40])
def test_pieces_cover_the_batch_within_the_budget(batch, size):
    samples = range(batch)
    parts = [samples[piece] for piece in pieces.pieces(batch, size, CPU)]
    assert [sample for part in parts for sample in part] == list(samples)
    assert all(len(part) == 1 or len(part) * size <= pieces.CPU_ELEMENTS for part in parts)


@pytest.mark.parametrize("kind", ["stacked", "per-field", "sparse", "everything"])
@pytest.mark.parametrize("op", OPS)
def test_lookups_in_pieces(large, op, kind):
    check(CPU, case(op, kind, (11, 5, 4)), coarse=op == "conv_topk")


@pytest.mark.parametrize("op", [*OPS[1:], "kmax_pool"])
def test_tensors_in_pieces(large, op):
    check(CPU, case(op, "tensor", (41, 5, 4)), coarse=op == "conv_topk")


@pytest.mark.parametrize("sparse", [False, True, "mixed"])
@pytest.mark.parametrize("reduce", ["all", "pair", "none"])
def test_by_partner_in_pieces(large, reduce, sparse):
    kind = Kind("by_partner", values=True, padding=-1, frozen_tables=sparse == "mixed", sparse=sparse)
    check(CPU, case("ffm", kind, (7, 5, 2), reduce=reduce))


@pytest.mark.parametrize("options", [{"stride": 2}, {"dilation": 2, "height": 2}, {"channels": 30}])
def test_each_kind_of_convolution_in_pieces(large, options):
    check(CPU, case("conv_topk", "tensor", (11, 7, 4), **options), coarse=True)


@pytest.mark.parametrize("fields", [1, 2, 3, 4, 7, 16, 39, 131])
def test_any_number_of_fields(large, fields):
    check(CPU, case("bi_interaction", "tensor", (3, fields, 4)), torch.float64)


@pytest.mark.parametrize("field", [0, 20, 38])
@pytest.mark.parametrize("batch", [8, 800], ids=["exact", "usual-then-exact"])
@pytest.mark.parametrize("factor", [1e5, 1e12])
def test_a_huge_field_cancels_nothing(batch, field, factor):
    x = torch.rand(batch, 39, 16)
    x[::2, field] *= factor
    found = []
    for library, given in ((fastfm, x), (reference, x[:2].double())):
        result = library.fm(given.requires_grad_())
        found.append((result[:2].double(), torch.autograd.grad(result.sum(), given)[0][:2].double()))
    torch.testing.assert_close(*found, rtol=1e-6, atol=0)


def test_the_matmul_precision_flag_keeps_matrix_products_out_of_other_ops(request, monkeypatch):
    flags = torch.backends.mkldnn.matmul
    request.addfinalizer(functools.partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = "bf16"
    monkeypatch.setattr(torch, "bmm", None)
    check(CPU, case("fm"))
    check(CPU, case("conv_topk"), coarse=True)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
@pytest.mark.parametrize("op", ["dense", "fm", "bi_interaction", "pairwise_dot", "ffm"])
@pytest.mark.parametrize("sparse", [False, True])
def test_an_empty_axis(op, shape, sparse):
    batch, fields, dim = shape
    table = torch.randn(5, *((fields, dim) if op == "ffm" else (dim,)), requires_grad=True)
    values = torch.ones(batch, fields, requires_grad=True)
    x = fastfm.lookup(torch.ones(batch, fields, dtype=torch.int64), table, values=values, sparse=sparse)
    result = x.dense() if op == "dense" else getattr(fastfm, op)(x)
    result.sum().backward()
    torch.testing.assert_close(result, getattr(reference, op)(x))
    assert table.grad.shape == table.shape
    assert not table.grad.to_dense().any() and not values.grad.any()
    assert not sparse or table.grad.sparse_dim() == 1


@pytest.mark.parametrize("stride", [1, 2])
def test_a_column_of_nothing_but_padding(stride):
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((2, 0, 4), (3, 1, 2, 1), (3,)))
    result = fastfm.conv_topk(x, weight, bias, k=1, padding=2, stride=stride)
    result.sum().backward()
    assert result.equal(bias[:, None, None].expand(2, 3, 1, 4))
    assert not weight.grad.any() and bias.grad.tolist() == [8, 8, 8]
