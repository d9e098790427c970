"""Shapes at which a GPU program holds every field, or a whole column, at once; and those just beyond."""

import pytest
import torch

from tests.ops.cases import case, check


@pytest.mark.parametrize(
    ("op", "fields", "dim", "options", "dtype"),
    [
        ("pairwise_dot", 32, 40, {"order": "tril", "diagonal": True}, torch.float32),
        ("pairwise_dot", 47, 8, {"diagonal": True}, torch.float64),
        ("pairwise_dot", 48, 8, {"order": "tril"}, torch.float32),
        ("fwfm", 39, 16, {}, torch.float16),
    ],
)
def test_pairwise(kernel_device, op, fields, dim, options, dtype):
    check(kernel_device, case(op, shape=(2, fields, dim), **options), dtype)


@pytest.mark.parametrize(("fields", "stride"), [(40, 3), (41, 1)])
def test_convolution(kernel_device, fields, stride):
    check(kernel_device, case("conv_topk", "tensor", (2, fields, 4), stride=stride), coarse=True)


@pytest.mark.parametrize(("channels", "fields", "height"), [(4, 10, 3), (6, 13, 5), (3, 19, 2), (2, 4, 16)])
def test_channels_that_share_a_thread(kernel_device, channels, fields, height):
    draw = case("conv_topk", "tensor", (3, fields, 6), channels=channels, height=height)
    check(kernel_device, draw, coarse=True)
