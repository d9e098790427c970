"""The paths that only a large batch takes, reached here by shrinking the limits."""

import functools

import pytest
import torch

import fastfm
from fastfm import reference
from fastfm.common import pieces
from fastfm.fallback import fm
from fastfm.gradients import runs
from fastfm.gradients import tables as scatter
from tests.ops.cases import KINDS, OPS, Kind, assert_near, case, check

CPU = torch.device("cpu")


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(pieces, "CPU_ELEMENTS", 40)
    monkeypatch.setattr(fm, "_SMALL", 0)
    monkeypatch.setattr(scatter, "_WORTH_SORTING", 0)
    monkeypatch.setattr(runs, "_STRETCH", 3)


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


@pytest.mark.parametrize("kind", list(KINDS)[1:])
@pytest.mark.parametrize("op", ["dense", "ffm"])
def test_wide_rows_are_summed_in_runs(large, op, kind):
    check(CPU, case(op, kind, (11, 5, 16)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("tables", ["stacked", "shared", "per_field", "repeated"])
@pytest.mark.parametrize("op", ["fm", "bi_interaction"])
@pytest.mark.parametrize("options", [False, True], ids=["plain", "values-padding-frozen"])
def test_fm_by_row(large, monkeypatch, options, op, tables, sparse, dtype):
    """With one number a row, some samples cancel and take the exact form."""
    monkeypatch.setattr(scatter.TableGradients, "add", None)
    kind = Kind(tables, options, "per_field" if options else None, frozen_rows=options, sparse=sparse)

    def with_constant_values(draw):
        def drawn(t):
            call = draw(t)
            if options:
                t.leaves.pop("table's values").requires_grad_(False)
            return call

        return drawn

    for dim in (1, 4):
        check(CPU, with_constant_values(case(op, kind, (41, 5, dim))), dtype)


def test_fm_by_row_with_a_first_order_term_of_other_ids(large):
    table, weights = torch.randn(9, 4, requires_grad=True), torch.randn(9, requires_grad=True)
    x, linear = (fastfm.lookup(torch.randint(9, (20, 3)), each) for each in (table, weights))
    torch.testing.assert_close(
        *(torch.autograd.grad(ops.fm(x, linear).sum(), (table, weights)) for ops in (fastfm, reference))
    )


@pytest.mark.parametrize("odd", [1e6, torch.inf, torch.nan])
def test_fm_by_row_with_an_extreme_row(large, odd):
    table, ids = torch.rand(9, 4), torch.randint(3, 9, (20, 3))
    table[0], ids[::4] = odd, torch.arange(3)
    x = fastfm.lookup(ids, table.requires_grad_())
    found, expected = (torch.autograd.grad(ops.fm(x).sum(), table)[0] for ops in (fastfm, reference))
    assert found.isfinite().equal(expected.isfinite())
    torch.testing.assert_close(found[expected.isfinite()], expected[expected.isfinite()])


@pytest.mark.parametrize("value", [1e20, 1e-24])
def test_fm_by_row_with_values_whose_square_leaves_float32(large, value):
    table, values = torch.rand(6, 4), torch.tensor([value, 1, 1]).expand(20, 3)
    table[:2] /= value
    x = fastfm.lookup(torch.randint(2, (20, 3)), table.requires_grad_(), field_sizes=[2] * 3, values=values)
    found, expected = (torch.autograd.grad(ops.fm(x).sum(), table)[0] for ops in (fastfm, reference))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("sparse", [False, True])
def test_fm_by_row_is_accurate_on_a_hot_row(sparse):
    """Equal terms round the same way each time, and the subtraction magnifies that tenfold here."""
    table, batch = torch.tensor([[1.0] * 4, [0.1] * 4], requires_grad=True), 100_000
    x = fastfm.lookup(torch.arange(2).expand(batch, 2), table, sparse=sparse)
    (found,) = torch.autograd.grad(fastfm.fm(x).mean(), table)
    assert_near(found.to_dense()[0], table[1], 1e-4)


@pytest.mark.parametrize("rows", [[], [5], [3, 1, 3, 3, 1], [2**62, 7, 2**62], [-1, 4, -1, -(2**62)]])
def test_runs_of_any_rows(rows):
    found = runs.runs_of(torch.tensor(rows, dtype=torch.int64))
    assert found.rows.tolist() == sorted(set(rows))
    assert found.sum(torch.ones(len(rows), 1))[:, 0].tolist() == [rows.count(n) for n in sorted(set(rows))]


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
