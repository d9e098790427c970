"""What `TableGradients` promises to backends and optimizers."""

import pytest
import torch

import fastfm
from fastfm import reference
from fastfm.gradients import tables as scatter
from fastfm.lookups.reading import EVERY_SAMPLE
from tests.ops.cases import Kind, case, check

CPU = torch.device("cpu")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("fastfm.gradients.sparse._can_drop", lambda rows: False)


def leaves(count, *shape, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for _ in range(count)]


@pytest.mark.parametrize("count", [1, 3])
def test_a_gradient_laid_out_by_field_is_not_copied(count):
    tables, ids = leaves(count, 9, 4), torch.randint(9, (5, 3))
    x = fastfm.lookup(ids, tables if count > 1 else tables[0], sparse=True)
    by_field, gradients = torch.randn(3, 5, 4), scatter.TableGradients(x, False, (True,) * count)
    gradients.add(EVERY_SAMPLE, by_field.transpose(0, 1))
    expected = torch.autograd.grad(reference.dense(x), tables, by_field.transpose(0, 1))
    for slot, found in enumerate(gradients.table_gradients()):
        assert found._values().data_ptr() == by_field[slot].data_ptr()
        torch.testing.assert_close(found.to_dense(), expected[slot])


@pytest.mark.parametrize("shape", [(1, 1), (4, 1), (1, 4), (4, 4)])
def test_sparse_gradients_share_no_memory_with_the_caller(shape):
    (table,), (linear,), ids = leaves(1, 9, 2), leaves(1, 9), torch.randint(9, shape)
    x = fastfm.lookup(ids, table, sparse=True)
    for result, leaf in ((x.dense(), table), (fastfm.fm(x, linear), linear)):
        grad = torch.ones_like(result)
        (found,) = torch.autograd.grad(result, leaf, grad)
        assert found._values().data_ptr() != grad.data_ptr() and found._indices().data_ptr() != ids.data_ptr()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tables", ["stacked", "per_field", "repeated", "by_partner"])
def test_skipping_without_dropping(as_on_a_gpu, tables, dtype):
    kind = Kind(tables, padding="per_field", frozen_rows=True, bags=True, sparse=True)
    check(CPU, case("ffm", kind), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_skipped_entries_name_no_new_row(as_on_a_gpu, dtype):
    shared, unread = leaves(2, 9, 2, dtype=dtype)
    ids = torch.tensor([[-1, -1, 5], [-1, -1, -1], [-1, -1, 3]])
    fastfm.lookup(ids, [shared, unread, shared], padding_idx=-1, sparse=True).dense().sum().backward()
    assert set(shared.grad._indices()[0].tolist()) == {3, 5}
    assert unread.grad._values().signbit().all() and not unread.grad._values().any()


@pytest.mark.parametrize("dim", [1, 2, 3, 10, 16])
@pytest.mark.parametrize("offset", [0, 1])
def test_rows_of_any_width_and_alignment(monkeypatch, dim, offset):
    monkeypatch.setattr(scatter, "_FRESH_PAGES", 1)
    (table,), ids = leaves(1, 9, dim), torch.randint(9, (20, 3))
    x, grad = fastfm.lookup(ids, table), torch.randn(60 * dim + offset)[offset:].view(20, 3, dim)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, table, grad) for y in (x.dense(), reference.dense(x)))
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_values_get_a_gradient_of_their_own_dtype(dtype):
    (table,), (values,), ids = leaves(1, 9, 4), leaves(1, 5, 3, dtype=dtype), torch.randint(9, (5, 3))
    fastfm.lookup(ids, table, values=values).dense().sum().backward()
    torch.testing.assert_close(values.grad, table[ids].sum(2).to(dtype))


def test_vectors_and_columns_as_tables_of_one_lookup():
    tables = [*leaves(1, 9), *leaves(1, 9, 1)]
    for order in (tables, tables[::-1]):
        for sparse in (False, True):
            x = fastfm.lookup(torch.randint(9, (5, 2)), order, sparse=sparse)
            ours, expected = (torch.autograd.grad(y.sum(), order) for y in (x.dense(), reference.dense(x)))
            torch.testing.assert_close([each.to_dense() for each in ours], expected)
