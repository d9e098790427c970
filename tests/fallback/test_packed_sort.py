"""Each way that the CPU finds the k largest, bit for bit against a stable sort."""

import math

import pytest
import torch

import fastfm
from fastfm import reference
from fastfm.fallback import packed_sort

# [outer, length, inner] and k
METHODS = {
    "sort": ((7, 39, 16), 19),
    "all": ((2, 20, 3), 20),
    "partition": ((3, 300, 2), 40),
    "minima": ((2, 19, 300), 4),
    "short-minima": ((2, 4, 300), 4),
    "scan": ((5, 300, 1), 7),
    "strided-scan": ((2, 200, 3), 6),
}
TINY = 1e-45
NUMBERS = {
    "distinct": lambda shape: torch.randn(shape),
    "ties": lambda shape: drawn([-math.inf, -3e38, -1, -TINY, 0.0, TINY, 1, 3e38, math.inf], shape),
    "zeros": lambda shape: drawn([-0.0, 0.0, -TINY], shape),
    "nan": lambda shape: drawn([math.nan, -math.nan, math.inf, *range(50)], shape),
    "one-nan": lambda shape: torch.randn(shape).index_fill_(1, torch.tensor(1), math.nan),
    "masked": lambda shape: torch.full(shape, -math.inf),
}


def drawn(numbers, shape):
    return torch.tensor(numbers)[torch.randint(len(numbers), shape)]


def assert_selects_like_the_reference(x, k, order):
    x.requires_grad_()
    ours, expected = (library.kmax_pool(x, k, 1, order=order) for library in (fastfm, reference))
    assert ours.view(torch.int32).equal(expected.view(torch.int32))
    grad = torch.randn_like(ours)
    assert torch.autograd.grad(ours, x, grad)[0].equal(torch.autograd.grad(expected, x, grad)[0])


@pytest.mark.parametrize("order", ["value", "position"])
@pytest.mark.parametrize("numbers", NUMBERS)
@pytest.mark.parametrize("method", METHODS)
def test_exact(method, numbers, order):
    shape, k = METHODS[method]
    assert_selects_like_the_reference(NUMBERS[numbers](shape), k, order)


@pytest.mark.parametrize("chunk", [10, 100, 2000])
@pytest.mark.parametrize("method", METHODS)
def test_chunks_on_several_threads(monkeypatch, method, chunk):
    monkeypatch.setattr(packed_sort, "_CHUNK", chunk)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    shape, k = METHODS[method]
    assert_selects_like_the_reference(NUMBERS["ties"](shape), k, "value")


def test_the_input_is_left_as_it_was():
    x = torch.randn(4, 300)
    before = x.clone()
    fastfm.kmax_pool(x, 3, 1)
    assert x.equal(before) and x.untyped_storage().resizable()
