"""What optimizers and callers may expect of a table's gradient."""

import pytest
import torch

import fastfm
from fastfm import reference
from fastfm.common import pieces
from fastfm.gradients import tables as table_gradients
from fastfm.gradients.listing import add_listed
from tests.ops.cases import OPS, Kind, case, check, is_interpreted, label, spare_compiling


def leaves(device, count, *shape, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for _ in range(count)]


@pytest.mark.parametrize("count", [1, 3])
def test_listed_gradients_are_not_copied(count):
    tables, ids = leaves("cpu", count, 9, 4), torch.randint(9, (5, 3))
    x = fastfm.lookup(ids, tables if count > 1 else tables[0], sparse=True)
    by_field, gradients = (
        torch.randn(3, 5, 4),
        table_gradients.TableGradients(x, [False] * 3 + [True] * count),
    )
    add_listed(gradients, slice(0, 5), by_field)
    expected = torch.autograd.grad(reference.dense(x), tables, by_field.transpose(0, 1))
    for slot, found in enumerate(gradients.finish()[3:]):
        assert found._values().data_ptr() == by_field[slot].data_ptr()
        torch.testing.assert_close(found.to_dense(), expected[slot])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_listed_padding_names_no_new_row(dtype):
    shared, unread = leaves("cpu", 2, 9, 2, dtype=dtype)
    ids = torch.tensor([[-1, -1, 5], [-1, -1, -1], [-1, -1, 3]])
    x = fastfm.lookup(ids, [shared, unread, shared], padding_idx=-1, sparse=True)
    gradients = table_gradients.TableGradients(x, [False, False, False, True, True])
    add_listed(gradients, slice(0, 3), torch.ones(3, 3, 2))
    of_shared, of_unread = gradients.finish()[3:]
    assert set(of_shared._indices()[0].tolist()) == {3, 5}
    assert of_unread._values().signbit().all() and not of_unread._values().any()


@pytest.mark.parametrize("shape", [(1, 1), (4, 1), (1, 4), (4, 4)], ids=label)
def test_sparse_gradients_share_no_memory_with_the_caller(device, shape):
    (table,), (linear,), ids = (
        leaves(device, 1, 9, 2),
        leaves(device, 1, 9),
        torch.randint(9, shape).to(device),
    )
    x = fastfm.lookup(ids, table, sparse=True)
    for result, leaf in ((x.dense(), table), (fastfm.fm(x, linear), linear)):
        grad = torch.ones_like(result)
        (found,) = torch.autograd.grad(result, leaf, grad)
        assert found._values().data_ptr() != grad.data_ptr() and found._indices().data_ptr() != ids.data_ptr()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=label)
@pytest.mark.parametrize("tables", ["stacked", "per_field", "repeated", "by_partner"])
def test_sparse_gradients_with_padding_and_frozen_rows(device, tables, dtype):
    spare_compiling(device, dtype == torch.bfloat16)
    check(
        device,
        case("ffm", Kind(tables, padding="per_field", frozen_rows=True, bags=True, sparse=True)),
        dtype,
    )


@pytest.mark.parametrize("dim", [1, 2, 3, 10, 16, 17])
def test_rows_of_any_width_and_alignment_in_fresh_pages(device, monkeypatch, dim):
    monkeypatch.setattr(table_gradients, "_FRESH_PAGES", 1)
    (table,), ids = leaves(device, 1, 9, dim), torch.randint(9, (20, 3), device=device)
    x, grad = fastfm.lookup(ids, table), torch.randn(60 * dim + 1, device=device)[1:].view(20, 3, dim)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, table, grad) for y in (x.dense(), reference.dense(x)))
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=label)
def test_values_get_a_gradient_of_their_own_dtype(device, dtype):
    (table,), (values,) = leaves(device, 1, 9, 4), leaves(device, 1, 5, 3, dtype=dtype)
    ids = torch.randint(9, (5, 3), device=device)
    fastfm.lookup(ids, table, values=values).dense().sum().backward()
    torch.testing.assert_close(values.grad.float(), table[ids].sum(2).to(dtype).float())


@pytest.mark.parametrize("sparse", [False, True])
def test_vectors_and_columns_as_tables_of_one_lookup(device, sparse):
    tables = [*leaves(device, 1, 9), *leaves(device, 1, 9, 1)]
    for order in (tables, tables[::-1]):
        x = fastfm.lookup(torch.randint(9, (5, 2), device=device), order, sparse=sparse)
        ours, expected = (torch.autograd.grad(y.sum(), order) for y in (x.dense(), reference.dense(x)))
        torch.testing.assert_close([each.to_dense() for each in ours], expected)


@pytest.mark.parametrize("odd", [1e6, torch.inf, torch.nan])
def test_an_extreme_row_spoils_only_its_partners(device, odd):
    table, ids = torch.rand(9, 4), torch.randint(3, 9, (20, 3))
    table[0], ids[::4] = odd, torch.arange(3)
    table = table.to(device).requires_grad_()
    x = fastfm.lookup(ids.to(device), table)
    found, expected = (torch.autograd.grad(ops.fm(x).sum(), table)[0] for ops in (fastfm, reference))
    torch.testing.assert_close(found[3:], expected[3:])
    assert found[1:3].isfinite().equal(expected[1:3].isfinite())


@pytest.mark.parametrize("value", [1e20, 1e-24])
def test_values_whose_square_leaves_float32(device, value):
    table, values = torch.rand(6, 4, device=device), torch.tensor([value, 1, 1], device=device).expand(20, 3)
    table[:2] /= value
    ids = torch.randint(2, (20, 3), device=device)
    x = fastfm.lookup(ids, table.requires_grad_(), field_sizes=[2] * 3, values=values)
    found, expected = (torch.autograd.grad(ops.fm(x).sum(), table)[0] for ops in (fastfm, reference))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)], ids=label)
@pytest.mark.parametrize("op", ["dense", "fm", "bi_interaction", "pairwise_dot", "ffm"])
@pytest.mark.parametrize("sparse", [False, True])
def test_an_empty_axis(device, op, shape, sparse):
    batch, fields, dim = shape
    (table,), (values,) = (
        leaves(device, 1, 5, *[fields][: op == "ffm"], dim),
        leaves(device, 1, batch, fields),
    )
    x = fastfm.lookup(torch.ones_like(values, dtype=torch.int64), table, values=values, sparse=sparse)
    result = x.dense() if op == "dense" else getattr(fastfm, op)(x)
    result.sum().backward()
    torch.testing.assert_close(result, getattr(reference, op)(x))
    assert table.grad.shape == table.shape
    assert not table.grad.to_dense().any() and not values.grad.any()
    assert not sparse or table.grad.sparse_dim() == 1


@pytest.mark.parametrize("batch", [0, 1, 7, 100_003])
@pytest.mark.parametrize("size", [0, 1, 624, 2**40])
def test_pieces_cover_the_batch_within_the_budget(batch, size):
    samples = range(batch)
    parts = [samples[piece] for piece in pieces.pieces(batch, size, torch.device("cpu"))]
    assert [sample for part in parts for sample in part] == list(samples)
    assert all(len(part) == 1 or len(part) * size <= pieces.CPU_ELEMENTS for part in parts)


@pytest.mark.parametrize(
    ("op", "kind", "options"),
    [
        *((op, kind, {}) for op in OPS for kind in ("stacked", "sparse", "everything")),
        *((op, "tensor", {}) for op in (*OPS[1:], "kmax_pool")),
        *(("conv_topk", kind, {"filters": 700}) for kind in ("tensor", "sparse", "values-padding")),
        ("ffm", Kind("by_partner", values=True, padding=-1, frozen_tables=True, sparse="mixed"), {}),
    ],
    ids=label,
)
def test_a_batch_in_pieces(device, monkeypatch, op, kind, options):
    if is_interpreted(device) and not options:
        pytest.skip("Triton takes only wide convolutions in pieces")
    spare_compiling(device, not options)
    monkeypatch.setattr(pieces, "CPU_ELEMENTS", 40)
    monkeypatch.setattr(pieces, "DEVICE_ELEMENTS", 40)
    check(device, case(op, kind, (3 if options else 11, 5, 4), **options), coarse=op == "conv_topk")
