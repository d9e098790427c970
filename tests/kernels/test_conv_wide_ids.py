"""The fused wide convolution's own assertion on ids."""

from tests.kernels.test_id_checks import assert_reported, only_kernels_check, pytestmark  # noqa: F401
from tests.ops.cases import Inputs, case


def test_every_program_of_a_wide_conv_checks_its_share(monkeypatch):
    monkeypatch.setattr("fastfm.kernels.gpu.conv_topk.WIDE_DESIGN", "fused")
    monkeypatch.setattr("fastfm.kernels.gpu.conv_topk._is_narrow", lambda *_: False)
    call = case("conv_topk", shape=(9, 3, 5), k=1)(Inputs("cpu"))
    for sample, bad in ((0, 2), (4, 2**40), (8, -2)):
        assert_reported(call, sample, 1, bad)
