"""What only Triton's wide convolutions have: the fused kernels' tiles, and the choice of a design."""

import math

import pytest
import torch

import fastfm
from fastfm import reference
from fastfm.common import pieces
from tests.conftest import TARGETS, forcing
from tests.ops.cases import KINDS, Inputs, case, check, label, spare_compiling

pytest.importorskip("triton")
from fastfm.kernels.gpu import conv_topk, conv_wide, conv_wide_backward, tensor_cores


@pytest.fixture(params=TARGETS[-1:])
def device(request, monkeypatch):
    """Triton's device, where even small layers are fused."""
    if not tensor_cores.has_tf32():
        pytest.skip("this GPU leaves wide layers to cuDNN")
    monkeypatch.setattr(conv_topk, "WIDE_DESIGN", "fused")
    monkeypatch.setattr(conv_topk, "_is_narrow", lambda *_: False)
    monkeypatch.setattr(conv_topk, "_CUDNN", None)
    with forcing(request.param) as device:
        yield device


@pytest.mark.parametrize("kind", KINDS)
def test_fused_conv_on_every_kind_of_input(device, kind):
    spare_compiling(device, kind not in ("sparse", "everything"))
    check(device, case("conv_topk", kind, (3, 5, 4)))


@pytest.mark.parametrize("tf32", [False, True], ids=["float32", "tf32"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 18, 3), {"channels": 3, "filters": 17, "height": 5, "k": 13, "order": "position"}),
        ((1, 13, 8), {"channels": 130, "filters": 130, "padding": "full"}),
        ((2, 20, 5), {"channels": 2, "stride": 3, "height": 8, "dilation": 2, "padding": 7}),
    ],
    ids=label,
)
def test_fused_conv_over_several_tiles(device, monkeypatch, shape, options, tf32):
    """TF32 holds these numbers exactly, and without an activation their slopes too."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
    check(device, case("conv_topk", "tensor", shape, activation=None, **options), coarse=True)


def test_fused_conv_sums_several_shares_of_a_batch(device, monkeypatch):
    monkeypatch.setattr(conv_wide_backward, "_BUSY_PROGRAMS", 2)
    check(device, case("conv_topk", "tensor", (17, 5, 4), channels=2))


@pytest.mark.parametrize("name", ["x", "weight", "bias"])
def test_fused_conv_with_one_gradient_wanted(device, name):
    def draw(t):
        call = case("conv_topk", "tensor", (3, 5, 4))(t)
        for other in t.leaves.keys() - {name}:
            t.leaves.pop(other).requires_grad_(False)
        return call

    check(device, draw)


@pytest.mark.parametrize("kind", ["stacked", "bags"])
def test_fused_conv_does_not_round_its_operands(device, kind):
    """A pooled row, and a float32 weight under autocast, hold more bits than the table's dtype."""
    t = Inputs(device, torch.float16)
    call = case("conv_topk", kind, (3, 5, 4), activation=None, k=5)(t)
    weight = call.arguments["weight"].detach()
    weight = weight if kind == "bags" else weight.float() * 1.0003
    with torch.autocast(device.type, torch.float16):
        fused = call(weight=weight)
        with fastfm.backend("torch"):
            plain = call(weight=weight)
    assert (fused != plain).float().mean() < 0.05


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # the interpreter's numpy
def test_fused_conv_keeps_an_infinite_weight(device):
    x = torch.tensor([[[1.0], [-2.0], [0.3]]], device=device)
    weight = torch.tensor([math.inf, 0.1], device=device).view(2, 1, 1, 1)
    torch.testing.assert_close(fastfm.conv_topk(x, weight, k=3), reference.conv_topk(x, weight, k=3))


def test_fused_conv_of_a_strided_image(device):
    def channels_last(tensor):
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    check(device, case("conv_topk", "tensor", (2, 5, 4), channels=3), view=channels_last)


@pytest.mark.parametrize("shape", [(0, 5, 4), (2, 5, 0)], ids=label)
def test_fused_conv_of_no_places(device, shape):
    t = Inputs(device)
    case("conv_topk", "tensor", shape)(t)().sum().backward()
    assert not t.leaves["weight"].grad.any() and not t.leaves["bias"].grad.any()


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({}, torch.float64), ({"height": 9}, torch.float32), ({"dilation": 13}, torch.float32)],
    ids=label,
)
@pytest.mark.parametrize("target", TARGETS[-1:])
def test_conv_that_cannot_be_fused_goes_to_cudnn(monkeypatch, target, options, dtype):
    monkeypatch.setattr(conv_topk, "WIDE_DESIGN", "fused")
    monkeypatch.setattr(conv_wide, "forward", None)
    with forcing(target) as device:
        check(device, case("conv_topk", "tensor", (1, 5, 4), channels=17, **options), dtype, coarse=True)


@pytest.mark.parametrize("kind", ["tensor", "sparse", "values-padding"])
@pytest.mark.parametrize("target", TARGETS[-1:])
def test_conv_through_cudnn_in_pieces(monkeypatch, target, kind):
    monkeypatch.setattr(conv_topk, "WIDE_DESIGN", "cudnn")
    monkeypatch.setattr(conv_topk, "_is_narrow", lambda *_: False)
    monkeypatch.setattr(pieces, "CPU_ELEMENTS", 40)
    monkeypatch.setattr(pieces, "DEVICE_ELEMENTS", 40)
    with forcing(target) as device:
        check(device, case("conv_topk", kind, (3, 5, 4)), coarse=True)


@pytest.mark.parametrize("allowed", [False, True])
def test_convolutions_follow_the_cudnn_flag(allowed):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
        assert tensor_cores.convolutions_allow_tf32() == allowed
