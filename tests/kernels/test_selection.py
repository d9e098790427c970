"""The integer form of the selection, which GPUs with slow float64 take."""

import pytest
import torch

import fastfm

selection = pytest.importorskip("fastfm.kernels.gpu.selection")


@pytest.mark.parametrize("order", ["value", "position"])
def test_integer_words(device, monkeypatch, request, order):
    monkeypatch.setattr(selection, "_has_fast_doubles", lambda: False)
    selection.plan_selection.cache_clear()
    request.addfinalizer(selection.plan_selection.cache_clear)
    x = torch.randint(-3, 3, (4, 20, 3), device=device).float().requires_grad_()
    results = [ops.kmax_pool(x, 5, 1, order=order) for ops in (fastfm, fastfm.reference)]
    slopes = torch.randn_like(results[0])
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(result, x, slopes)[0] for result in results))
