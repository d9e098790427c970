"""A narrow convolution's backward at a k so large that the GPU's rows look their gradients up."""

import math

import pytest
import torch

from fastfm import reference
from tests.ops.cases import Inputs, case, check, differentiate, label


@pytest.mark.parametrize(
    ("kind", "shape", "options", "dtype"),
    [
        ("tensor", (9, 8, 16), {"k": 7, "channels": 2}, torch.float32),  # the most that three bits number
        ("values-padding", (3, 8, 3), {"k": 8, "activation": "relu"}, torch.float64),
        ("bags", (2, 12, 4), {"k": 6, "order": "position", "activation": None}, torch.float16),
        ("tensor", (2, 40, 2), {"k": 48, "height": 5, "dilation": 2, "padding": "full"}, torch.float32),
        ("tensor", (2, 90, 5), {"k": 16, "stride": 2, "dilation": 3}, torch.float32),  # in chunks
        ("tensor", (1, 300, 1), {"k": 9, "filters": 1}, torch.float32),  # positions of two bytes
        ("tensor", (2, 8, 4), {"k": 20, "padding": 9}, torch.float32),  # some entries reach only the bias
    ],
    ids=label,
)
def test_gradients(kernel_device, kind, shape, options, dtype):
    check(kernel_device, case("conv_topk", kind, shape, **options), dtype, coarse=True)


def test_a_nan_gradient_stays_within_its_window(kernel_device):
    def input_gradient(*library):
        t = Inputs(kernel_device, coarse=True)
        result = case("conv_topk", "tensor", (9, 8, 16), k=7, channels=2)(t)(*library)
        grad = torch.ones_like(result)
        grad[0, 0, 2, 1] = math.nan
        return differentiate(result, t, grad)["x"]

    torch.testing.assert_close(input_gradient(), input_gradient(reference), equal_nan=True)
