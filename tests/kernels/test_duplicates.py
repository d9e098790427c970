"""Combining the additions that a GPU block makes to one row."""

import pytest
import torch

import fastfm
from tests.conftest import TARGETS, forcing

duplicates = pytest.importorskip("fastfm.kernels.gpu.duplicates")


@pytest.mark.parametrize("order", [(0, 1, 0, 1, 1), (1, 0, 0, 1, 1)])
def test_rows_that_share_a_digest_stay_apart(order):
    rows = torch.tensor([5, (1 << duplicates._BITS.value) + 4])
    with forcing(TARGETS[-1]) as device:
        table = torch.zeros(int(rows[1]) + 1, 1, device=device, requires_grad=True)
        ids = rows[list(order), None].to(device)
        fastfm.lookup(ids, table).dense().sum().backward()
    assert table.grad[rows, 0].tolist() == [2, 3]
