"""The GPU's copies of hot rows, which ordinarily take a batch too large for the interpreter."""

import pytest
import torch

import fastfm
from tests.conftest import TARGETS, forcing
from tests.ops.cases import Kind, case, check

hot_rows = pytest.importorskip("fastfm.kernels.gpu.hot_rows")
source = pytest.importorskip("fastfm.kernels.gpu.source")


@pytest.fixture(params=TARGETS[-1:])
def device(request, monkeypatch):
    monkeypatch.setattr(hot_rows, "_SMALLEST_BATCH", 1)
    with forcing(request.param) as device:
        yield device


def found(x, batch):
    """The set of hot rows of each field."""
    hot, _ = hot_rows.find_hot_rows(*source.source_of(x), None, batch, torch.float32)
    return [set(rows) - {-1} for rows in hot[:, hot_rows._BUCKETS.value :].tolist()]


@pytest.mark.parametrize(
    ("op", "kind"),
    [
        ("pairwise_dot", "shared-padding"),
        ("pairwise_dot", "partly-frozen"),
        ("fwfm", "bags"),
        ("ffm", "values-padding"),
        ("ffm", Kind("by_partner", frozen_rows=True, frozen_tables=True)),
        ("afm", "per-field"),
        ("conv_topk", "stacked"),
        ("dense", "jagged"),
    ],
)
def test_gradients_pass_through_the_copies(device, op, kind):
    check(device, case(op, kind), coarse=op == "conv_topk")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_other_dtypes(device, dtype):
    check(device, case("ffm"), dtype)


def test_rows_beyond_the_slots_go_straight_to_the_table(device, monkeypatch):
    monkeypatch.setattr(hot_rows, "_COPIED_ELEMENTS", 2 * 5 * hot_rows.COPIES.value * 8)
    check(device, case("pairwise_dot", shape=(12, 5, 8)))


def test_finds_the_common_rows_and_no_others(device):
    ids = torch.randperm(2 * 4096).view(4096, 2) + 10
    draw = torch.rand(4096)
    ids[draw < 0.6, 0] = 7
    ids[draw < 0.12, 0] = 3
    ids[draw < 0.5, 1] = -1
    x = fastfm.lookup(ids.to(device), torch.zeros(9000, 4, device=device), padding_idx=-1)
    assert found(x, 4096) == [{3, 7}, set()]


def test_the_commoner_of_two_rows_wins_their_bucket(device):
    rival = 5 + hot_rows._BUCKETS.value
    ids = torch.tensor([5] * 4 + [rival] * 12, device=device)[:, None].expand(16, 2)
    table = torch.ones(rival + 1, 4, device=device, requires_grad=True)
    x = fastfm.lookup(ids, table)
    assert found(x, 16) == [{rival}, {rival}]
    fastfm.pairwise_dot(x).sum().backward()
    assert table.grad[[5, rival], 0].tolist() == [8, 24]
