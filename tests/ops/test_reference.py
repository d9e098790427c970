"""The reference shares the lookup's layout with the ops, so it is checked against code that does not."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fastfm import lookup, reference


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_same_function(actual, expected, *leaves):
    assert_close(actual, expected)
    grad = torch.randn_like(expected)
    assert_close(torch.autograd.grad(actual, leaves, grad), torch.autograd.grad(expected, leaves, grad))


def test_by_hand():
    x = torch.tensor([[[1.0, 2], [3, 4], [5, 6]]])
    linear = lookup(torch.tensor([[0, 1]]), torch.tensor([100.0, 1000]))
    assert reference.bi_interaction(x).tolist() == [[23, 44]]
    assert reference.fm(x).tolist() == [67]
    assert reference.fm(x, linear).tolist() == [1167]
    assert reference.pairwise_dot(x).tolist() == [[11, 17, 39]]
    assert reference.pairwise_dot(x, diagonal=True).tolist() == [[5, 11, 17, 25, 39, 61]]
    assert reference.pairwise_dot(x, order="tril", diagonal=True).tolist() == [[5, 11, 25, 17, 39, 61]]
    assert reference.pairwise_dot(x, first=torch.ones(1, 2), order="tril").tolist() == [
        [3, 7, 11, 11, 17, 39]
    ]
    assert reference.fwfm(x, torch.tensor([1.0, 0, -1]), linear).tolist() == [1072]


def test_lookup_by_hand():
    x = lookup(
        torch.tensor([[1, 0, 2, -1], [0, -1, -1, -1]]),
        torch.tensor([[1.0], [2], [10], [20], [30]]),
        field_sizes=[2, 3],
        values=torch.tensor([[3.0, 1, 2, 5], [1, 1, 1, 1]]),
        padding_idx=[None, -1],
        bag_sizes=[1, 3],
        pool="mean",
    )
    assert reference.dense(x).tolist() == [[[6], [35]], [[1], [0]]]
    assert reference.fm(x, torch.tensor([1.0, 1, 2, 0, 4])).tolist() == [6 * 35 + 3 + 5, 1]


def test_lookup_is_nn_embedding_field_by_field():
    first, second = nn.Embedding(3, 4, padding_idx=-1).double(), nn.Embedding(3, 4).double()
    nn.init.normal_(first.weight)
    ids, tables = torch.randint(3, (20, 3)), [first, second, first]
    expected = torch.stack([table(ids[:, f]) for f, table in enumerate(tables)], 1)
    assert_same_function(reference.dense(lookup(ids, tables)), expected, first.weight, second.weight)


def test_field_sizes_are_offsets():
    ids, table = torch.randint(2, (20, 3)), normal(9, 4)
    expected = table[ids + torch.tensor([0, 2, 6])]
    assert_same_function(reference.dense(lookup(ids, table, field_sizes=[2, 4, 3])), expected, table)


@pytest.mark.parametrize("pool", ["sum", "mean"])
def test_bags_are_embedding_bags(pool):
    ids, table, values = torch.randint(3, (30, 5)), normal(3, 4), normal(30, 5)
    weights = values.split([2, 3], 1) if pool == "sum" else (None, None)  # torch weighs sums only
    bags = [
        F.embedding_bag(bag, table, mode=pool, padding_idx=padding, per_sample_weights=weight)
        for bag, padding, weight in zip(ids.split([2, 3], 1), [0, 2], weights, strict=True)
    ]
    x = lookup(
        ids, table, values=values if pool == "sum" else None, padding_idx=[0, 2], bag_sizes=[2, 3], pool=pool
    )
    assert_same_function(reference.dense(x), torch.stack(bags, 1), *[table, values][: 1 + (pool == "sum")])


@pytest.mark.parametrize("form", ["rows", "flat", "by_partner"])
def test_ffm_is_a_loop_over_pairs(form):
    ids, table, linear = torch.randint(6, (5, 4)), normal(6, 4, 3), normal(6)
    tables = {"rows": table, "flat": table.flatten(1), "by_partner": table.unbind(1)}[form]
    x = lookup(ids, tables, by_partner=form == "by_partner")
    pairs = torch.stack(
        [table[ids[:, i], j] * table[ids[:, j], i] for i, j in itertools.combinations(range(4), 2)], 1
    )
    assert_close(reference.ffm(x, reduce="none"), pairs)
    assert_close(reference.ffm(x, reduce="pair"), pairs.sum(2))
    assert_same_function(reference.ffm(x, linear), pairs.sum((1, 2)) + linear[ids].sum(1), table, linear)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"padding": "valid"}, [21, 32, 43, 54]),
        ({"padding": "same"}, [21, 32, 43, 54, 5]),
        ({"padding": "full"}, [10, 21, 32, 43, 54, 5]),
        ({"padding": 2}, [0, 10, 21, 32, 43, 54, 5, 0]),
        ({"stride": 2}, [21, 43, 5]),
        ({"stride": 3}, [21, 54]),
        ({"dilation": 3}, [30, 41, 52, 3, 4]),
        ({"padding": "full", "dilation": 2, "stride": 3}, [10, 42, 5]),
    ],
)
def test_convolution_by_hand(options, expected):
    x, weight = torch.arange(1.0, 6).view(1, 5, 1), torch.tensor([1.0, 10]).view(1, 1, 2, 1)
    result = reference.conv_topk(x, weight, k=len(expected), order="position", **options)
    assert result.flatten().tolist() == expected


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_conv_topk_is_conv2d_activation_topk(activation):
    x, weight, bias = normal(3, 2, 7, 4), normal(5, 2, 3, 1), normal(5)
    expected = getattr(torch, activation)(F.conv2d(x, weight, bias, padding="same")).topk(3, 2).values
    assert_same_function(
        reference.conv_topk(x, weight, bias, k=3, activation=activation), expected, x, weight, bias
    )


def test_second_derivatives():
    ids = torch.randint(4, (3, 3))
    assert torch.autograd.gradgradcheck(lambda table: reference.fm(lookup(ids, table)), [normal(4, 2)])


@pytest.mark.parametrize("bad", [-1, 2])
def test_bad_id(bad):
    with pytest.raises(IndexError):
        reference.fm(lookup(torch.tensor([[bad, 0]]), torch.ones(4, 2), field_sizes=[2, 2]))
